#include <sys/mman.h>
#include <unistd.h>

#include <string>
#include <utility>
#include <vector>

#include <usbrdma/group/detail/launch/launch.hpp>

#include "support/test.hpp"

namespace {

using variables = std::vector<std::string>;

/// Reads a launch from exactly `given`, whatever launched the test itself.
ur::detail::launch launched(variables given, const ur::detail::launch_options& options = {}) {
  std::vector<char*> entries;
  for (std::string& entry : given) entries.push_back(entry.data());
  entries.push_back(nullptr);
  struct restorer {
    ~restorer() { environ = before; }
    char** before;
  } const restore{std::exchange(environ, entries.data())};
  return ur::detail::read_launch(options);
}

std::string summary(const variables& given, const ur::detail::launch_options& options = {}) {
  const ur::detail::launch self = launched(given, options);
  return ur::detail::concat(self.rank, "/", self.size, " ", self.coordinator);
}

void check_refused(const variables& given, std::string_view words) {
  test::throws([&] { return launched(given); }, ur::errc::invalid_argument, words);
}

class launcher_file {
 public:
  explicit launcher_file(std::string_view text) : file_(::memfd_create("launcher", 0)) {
    REQUIRE(::write(file_.get(), text.data(), text.size()) == std::ssize(text));
  }

  std::string as(std::string_view name) const {
    return ur::detail::concat(name, "=/proc/self/fd/", file_.get());
  }

 private:
  ur::detail::descriptor file_;
};

}  // namespace

TEST_CASE("options win over our variables, and those over a launcher's") {
  const variables all{"USBRDMA_RANK=1", "USBRDMA_SIZE=2", "USBRDMA_COORDINATOR=a:7", "RANK=3",
                      "WORLD_SIZE=4",   "MASTER_ADDR=b",  "USBRDMA_JOB=ours"};
  CHECK(summary(all) == "1/2 a:7");
  CHECK(launched(all).job == "ours");
  CHECK(launched(all).source == "USBRDMA_RANK and USBRDMA_SIZE");
  CHECK(summary(all, {5, 6, "c:9", ""}) == "5/6 c:9");
  CHECK(summary(all, {5, 6, "", ""}) == "5/6 a:7");
  CHECK(launched(all, {{}, {}, "", "mine"}).job == "mine");
  CHECK(summary({"RANK=3", "WORLD_SIZE=4", "MASTER_ADDR=b", "USBRDMA_COORDINATOR=a:7"}) ==
        "3/4 a:7");
}

TEST_CASE("a process with no launcher, or in a batch script without srun, is a group of one") {
  CHECK(summary({}) == "0/1 ");
  CHECK(summary({"SLURM_PROCID=0", "SLURM_NTASKS=8", "SLURM_JOB_ID=5"}) == "0/1 ");
}

TEST_CASE("a partial or malformed set of variables is named") {
  check_refused({"USBRDMA_RANK=0"}, "USBRDMA_RANK is set, but USBRDMA_SIZE is not");
  check_refused({"USBRDMA_SIZE=2", "RANK=0", "WORLD_SIZE=1"}, "but USBRDMA_RANK is not");
  check_refused({"USBRDMA_COORDINATOR=a:1"}, "but USBRDMA_RANK is not");
  check_refused({"USBRDMA_RANK=0", "USBRDMA_SIZE=2"}, "set USBRDMA_COORDINATOR");
  check_refused({"USBRDMA_RANK=2", "USBRDMA_SIZE=2"}, "rank 2 is out of range");
  check_refused({"USBRDMA_RANK=-1", "USBRDMA_SIZE=2"}, "USBRDMA_RANK is \"-1\"");
  check_refused({"USBRDMA_RANK=0", "USBRDMA_SIZE=two"}, "USBRDMA_SIZE is \"two\"");
  check_refused({"USBRDMA_RANK=1", "USBRDMA_SIZE=2", "USBRDMA_COORDINATOR=a"},
                "USBRDMA_COORDINATOR: address \"a\" has no port");
  check_refused({"USBRDMA_RANK=1", "USBRDMA_SIZE=2", "USBRDMA_COORDINATOR=a:0"}, "port 0");
  check_refused({"RANK=0", "OMPI_COMM_WORLD_SIZE=2"}, "RANK is set, but WORLD_SIZE is not");
  check_refused({"WORLD_SIZE=2"}, "WORLD_SIZE is set, but RANK is not");
  check_refused({"MLX_RANK=0"}, "MLX_HOSTFILE");
  test::throws([] { return launched({}, {1, {}, "", ""}); }, ur::errc::invalid_argument, "no size");
}

TEST_CASE("under torchrun the coordinator avoids the port of torchrun's own store") {
  CHECK(summary({"RANK=1", "WORLD_SIZE=2", "MASTER_ADDR=a", "MASTER_PORT=29500"}) == "1/2 a:29501");
  CHECK(summary({"RANK=1", "WORLD_SIZE=2", "MASTER_ADDR=::1", "MASTER_PORT=65535"}) ==
        "1/2 [::1]:65534");
  CHECK(summary({"RANK=5", "WORLD_SIZE=8", "MASTER_ADDR=a", "SLURM_PROCID=1", "SLURM_NTASKS=2",
                 "SLURM_STEP_NODELIST=b"}) == "5/8 a:29501");
}

TEST_CASE("under MPI the ranks find a coordinator, and two jobs get different ones") {
  const auto mpi = [](const std::string& one, const std::string& other = "PMIX_NAMESPACE=1") {
    return variables{"OMPI_COMM_WORLD_RANK=1", "OMPI_COMM_WORLD_SIZE=2", one, other};
  };
  const std::string local = "OMPI_COMM_WORLD_LOCAL_SIZE=2";
  CHECK(summary(mpi(local)).starts_with("1/2 127.0.0.1:2"));
  CHECK(summary(mpi(local)) != summary(mpi(local, "PMIX_NAMESPACE=2")));
  CHECK(summary(mpi("OMPI_MCA_orte_hnp_uri=7.0;tcp://192.0.2.1,192.0.2.9:4000"))
            .starts_with("1/2 192.0.2.1:2"));
  CHECK(summary(mpi("SLURM_JOB_NODELIST=n[1-2]", "SLURM_STEP_NODELIST=n2")).starts_with("1/2 n1:"));
  check_refused(mpi("OMPI_COMM_WORLD_LOCAL_SIZE=1"), "set USBRDMA_COORDINATOR");
  CHECK(summary({"PMI_ID=2", "PMI_SIZE=3", "MPI_LOCALNRANKS=3"}).starts_with("2/3 127.0.0.1:"));
}

TEST_CASE("under MPI the coordinator is every host that the launcher and the job name") {
  const auto hosts = [](variables given) {
    given.insert(given.end(), {"OMPI_COMM_WORLD_RANK=1", "OMPI_COMM_WORLD_SIZE=2"});
    const ur::detail::launch self = launched(given);
    std::string found;
    for (const std::string_view each : ur::detail::split(self.coordinator, ','))
      found += ur::detail::parse_address(each).host + " ";
    return found;
  };
  CHECK(
      hosts({"OMPI_MCA_orte_hnp_uri=7.0;usock;tcp://192.0.2.1,192.0.2.9:40;tcp6://[2001:db8::1]:41",
             "MASTER_ADDR=192.0.2.9", "SLURM_JOB_NODELIST=n[1-2]"}) ==
      "192.0.2.9 n1 192.0.2.1 2001:db8::1 ");
  CHECK(hosts({"PMIX_NAMESPACE=prterun-box-a-1-5155@1"}) == "box-a-1 ");
  for (const char* space : {"12345", "slurm.pmix.7.0", "prterun-box-a@1", "a-b-7", "prterun--7@1"})
    CHECK(hosts({"MASTER_ADDR=a", std::string("PMIX_NAMESPACE=") + space}) == "a ");
}

TEST_CASE("only a derived port has others to fall back on, and all keep to USBRDMA_PORTS") {
  const auto ports = [](variables given, const char* more) {
    given.emplace_back(more);
    std::vector<int> numbers;
    for (const auto& each : launched(given).derived_ports) numbers.push_back(each.number);
    return numbers;
  };
  const variables torch{"RANK=1", "WORLD_SIZE=2", "MASTER_ADDR=a"};
  const variables mpi{"PMI_RANK=1", "PMI_SIZE=2", "MPI_LOCALNRANKS=2"};
  CHECK(ports(torch, "MASTER_PORT=65533") ==
        std::vector{65534, 65535, 65532, 65531, 65530, 65529, 65528, 65527});
  CHECK(ports(torch, "USBRDMA_COORDINATOR=a:7").empty());
  for (const variables& job : {torch, mpi}) {
    const std::vector<int> confined = ports(job, "USBRDMA_PORTS=7472-7479");
    CHECK(confined.size() == 2);
    for (const int port : confined) CHECK((port >= 7472 && port <= 7479));
  }
}

TEST_CASE("under srun the coordinator is the first host of the compressed list") {
  const auto step = [](const std::string& hosts) {
    return variables{"SLURM_PROCID=1",  "SLURM_NTASKS=8", "SLURM_STEP_NUM_TASKS=2",
                     "SLURM_STEP_ID=3", "SLURM_JOB_ID=9", "SLURM_STEP_NODELIST=" + hosts,
                     "WORLD_SIZE=8"};
  };
  CHECK(summary(step("box[01-03,07],gpu5")).starts_with("1/2 box01:"));
  CHECK(summary(step("gpu5,box[01-03]")).starts_with("1/2 gpu5:"));
  CHECK(summary(step("r[1,2]n[08-11]-ib")).starts_with("1/2 r1n08-ib:"));
  CHECK(launched(step("a")).job == "9.3");
  for (const char* bad : {"box[01", "box[]", "box]1[", ",a"}) check_refused(step(bad), "host list");
}

TEST_CASE("a JACCL device matrix gives the size, however an editor saved it") {
  for (const char* text :
       {R"([[null,"a"],[["b","c"],null]])",
        "\xef\xbb\xbf\r\n[\r\n\r\n [null, \"\\u0061\\/\"],\r\n [[], null]]\r\n"}) {
    const launcher_file matrix(text);
    CHECK(summary({"MLX_RANK=0", "JACCL_RANK=1", matrix.as("MLX_IBV_DEVICES"),
                   "MLX_JACCL_COORDINATOR=a:32323"}) == "1/2 a:32323");
  }
}

TEST_CASE("a malformed MLX file is refused with its variable, line and cause") {
  const auto refused = [](std::string_view text, std::string_view words) {
    const launcher_file matrix(text);
    check_refused({"MLX_RANK=0", matrix.as("MLX_IBV_DEVICES")}, words);
    check_refused({"MLX_RANK=0", matrix.as("MLX_IBV_DEVICES")}, "MLX_IBV_DEVICES=/proc");
  };
  refused("[[null,\"a\"],\n[\"b\"]]", "that of rank 1 has 1 cells");
  refused("[[null,\"a\"],\n[None,null]]", "line 2: expected a string in double quotes at \"None");
  refused("[[null]", "but the file ends");
  refused("[[null]] x", "expected the end of the file");
  refused("[[\"a]]", "no closing quote");
  refused("[[\"\\u00", "escape");
  refused("{\"hosts\": []}", "this is an object");
  refused(std::string_view("\xff\xfe[\0]\0", 6), "not UTF-8");
  refused("", "the file is empty");
  refused("[[null],]", "no comma after the last item");
  refused("// made by hand\n[[null]]", "no comments");
  test::throws([] { return launched({"MLX_RANK=0", "MLX_HOSTFILE=/no/such/file"}); },
               std::errc::no_such_file_or_directory, "MLX_HOSTFILE=/no/such/file");
}

TEST_CASE("in an MLX ring each machine dials the next, whose address alone it may reach") {
  const launcher_file ring(
      R"([["a:32323"],["a:32324"],["b:32325","x:1"],["b:32326"],["c:32327"]])");
  const std::vector<std::string> expected{"a", "a", "c", "c", "a"};
  for (std::size_t rank = 0; rank < expected.size(); ++rank) {
    CHECK(launched({"MLX_RANK=" + std::to_string(rank), ring.as("MLX_HOSTFILE")}).coordinator ==
          expected[rank] + ":32323");
  }
  const launcher_file two_cables(R"([["a:1"],["b:2"],["c:3","d:4"]])");
  CHECK(summary({"MLX_RANK=1", two_cables.as("MLX_HOSTFILE")}) == "1/3 c:1,d:1");
  CHECK(summary({"MLX_RANK=0", "MLX_HOSTFILE="}) == "0/1 ");
  const launcher_file blank("\n");
  CHECK(summary({"MLX_RANK=0", blank.as("MLX_HOSTFILE")}) == "0/1 ");
  check_refused({"MLX_RANK=1", blank.as("MLX_HOSTFILE")}, "is empty, which means one rank");
  const launcher_file portless(R"([["a:1"],["b"]])");
  check_refused({"MLX_RANK=0", portless.as("MLX_HOSTFILE")}, "rank 1: address \"b\" has no port");
  CHECK(summary({"MLX_RANK=1", "MLX_WORLD_SIZE=2", "NCCL_HOST_IP=a"}) == "1/2 a:12346");
}
