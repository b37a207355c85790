// usage: mpirun mpi_decode ARGUMENTS..., which are those of decode_trial.hpp

#include <mpi.h>

#include <cstdio>
#include <exception>

#include "../programs/decode_trial.hpp"

// MPI's default error handler ends the job, so its calls return only on success.
int main(int count, char** arguments) try {
  MPI_Init(nullptr, nullptr);
  int rank = 0;
  int ranks = 0;
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  MPI_Comm_size(MPI_COMM_WORLD, &ranks);
  decode_trial trial(rank, ranks, std::span(arguments, count).subspan(1));
  while (trial.next()) {
    MPI_Allreduce(MPI_IN_PLACE, trial.data().data(), static_cast<int>(trial.data().size()),
                  MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD);
  }
  MPI_Finalize();
} catch (const std::exception& failure) {
  static_cast<void>(std::fprintf(stderr, "mpi_decode: %s\n", failure.what()));
  return 1;
}
