// Runs under mpirun, and only there.
#include <mpi.h>

#include "group/ranks.hpp"

namespace {

template <class T>
ur::task<> compare_with_mpi(ur::group& world, MPI_Datatype type, int count) {
  const auto block = static_cast<std::size_t>(count);
  const auto size = static_cast<std::size_t>(world.size());
  // Small whole numbers, so that the order of a float sum makes no difference.
  std::vector<T> in(size * block);
  for (std::size_t i = 0; i < in.size(); ++i) {
    in[i] = static_cast<T>(static_cast<int>((test::pattern(world.rank(), i) >> 8) % 41) - 20);
  }
  std::vector<T> ours(in.size());
  std::vector<T> theirs(in.size());
  const auto agree = [&](int status) { return status == MPI_SUCCESS && ours == theirs; };

  const std::array<std::pair<ur::reduce, MPI_Op>, 4> operations{{{ur::reduce::sum, MPI_SUM},
                                                                 {ur::reduce::product, MPI_PROD},
                                                                 {ur::reduce::min, MPI_MIN},
                                                                 {ur::reduce::max, MPI_MAX}}};
  for (const auto& [operation, twin] : operations) {
    ours = in;
    co_await world.all_reduce(ours, operation);
    CHECK(agree(
        MPI_Allreduce(in.data(), theirs.data(), count * world.size(), type, twin, MPI_COMM_WORLD)));
    co_await world.reduce_scatter(in, std::span(ours).first(block), operation);
    CHECK(agree(
        MPI_Reduce_scatter_block(in.data(), theirs.data(), count, type, twin, MPI_COMM_WORLD)));
  }
  co_await world.all_gather(std::span(in).first(block), ours);
  CHECK(agree(MPI_Allgather(in.data(), count, type, theirs.data(), count, type, MPI_COMM_WORLD)));
  co_await world.all_to_all(in, ours);
  CHECK(agree(MPI_Alltoall(in.data(), count, type, theirs.data(), count, type, MPI_COMM_WORLD)));
  ours = theirs = in;
  co_await world.broadcast(ours, 1);
  CHECK(agree(MPI_Bcast(theirs.data(), count * world.size(), type, 1, MPI_COMM_WORLD)));
}

}  // namespace

TEST_SUITE("mpirun") {
  ASYNC_TEST("ranks join unchanged under mpirun, and get the results of MPI") {
    REQUIRE(MPI_Init(nullptr, nullptr) == MPI_SUCCESS);
    int rank = -1;
    int size = -1;
    REQUIRE(MPI_Comm_rank(MPI_COMM_WORLD, &rank) == MPI_SUCCESS);
    REQUIRE(MPI_Comm_size(MPI_COMM_WORLD, &size) == MPI_SUCCESS);
    ur::group world = co_await ur::join(ctx);
    REQUIRE(size == 3);
    REQUIRE(world.rank() == rank);
    REQUIRE(world.size() == size);
    for (const int count : std::array{1, 251, 30'011}) {
      co_await compare_with_mpi<float>(world, MPI_FLOAT, count);
      co_await compare_with_mpi<double>(world, MPI_DOUBLE, count);
      co_await compare_with_mpi<std::int32_t>(world, MPI_INT32_T, count);
    }
    co_await world.close();
    CHECK(MPI_Finalize() == MPI_SUCCESS);
  }
}
