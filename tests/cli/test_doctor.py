import json
import re
import shutil
import subprocess
import threading
from collections.abc import Mapping
from pathlib import Path

from tool import ToolTest

BUS = "sys/bus/thunderbolt/devices"
OPTIONS = "sys/module/thunderbolt_ibverbs/parameters"
SUMMARY = "sys/kernel/debug/thunderbolt_ibverbs/summary"
PEERS = "sys/kernel/debug/thunderbolt_ibverbs/peers"
DEVICE = "sys/class/infiniband/usb4_rdma0"
PROVIDERS = "usr/lib/x86_64-linux-gnu/libibverbs"
CPU = "sys/devices/system/cpu/cpu1"
NO_GID = ":".join(["0000"] * 8)
SWITCHES = "bind_services allocate_rings start_rings negotiate_native enable_tunnels register_verbs"

# A path with its text, or with "-> TARGET" for a link, or with None to remove it.
Files = Mapping[str, str | None]


def peers(credits: int, returned: int = 4096, peer: int = 2, ready: int = 1, error: int = 0) -> str:
    """The driver's `peers` file, without most fields. The arguments describe the last rail."""
    return f"""peer 1 backend=native rails=1 native_qp_rr_rail_id=0
  rail=0x0 route=0x1 active=1 service_ready=1 data_ready=1 last_error=0 remote_rail=0x0
    data_tx_posted=0 data_tx_credit_stalls=0 data_tx_credit_received=0 tx_credits=768/768
peer {peer} backend=native rails=2 native_qp_rr_rail_id=0
  rail=0x0 route=0x1 active=1 service_ready=1 data_ready=1 last_error=0 remote_rail=0x0
    data_tx_posted=63 data_tx_credit_stalls=0 data_tx_credit_received=32 tx_credits=737/768
  rail=0x1 route=0x1 active=1 service_ready={ready} data_ready={ready} last_error={error} remote_rail=0x0
    data_tx_posted=5000 data_tx_credit_stalls=9 data_tx_credit_received={returned} tx_credits={credits}/768
    data_rx_completed=0 data_rx_credit_sent=0 rx_credit_pending=0"""


HEALTHY: Files = {
    "proc/cmdline": "quiet iommu=off",
    "proc/self/limits": "Max locked memory         unlimited            unlimited            bytes",
    "proc/self/status": "CapEff:\t0000000000000000\nCpus_allowed_list:\t0-3,8",
    "proc/sys/kernel/osrelease": "6.14.0-15-generic",
    "sys/devices/system/node/node0/cpulist": "0-3",
    "sys/devices/system/node/node1/cpulist": "4-7",
    f"{CPU}/cpuidle/state2/name": "C2",
    f"{CPU}/cpuidle/state2/latency": "18",
    "sys/class/net/eth0/operstate": "up",
    "sys/class/net/eth0/speed": "2500",
    "sys/class/net/eth0/mtu": "1500",
    "sys/class/net/tb0/device/driver": "-> ../thunderbolt-net",
    "sys/class/net/tb0/operstate": "up",
    "sys/class/net/tb0/mtu": "65520",
    f"{BUS}/domain0/security": "user",
    f"{BUS}/0-0/unique_id": "near",
    f"{BUS}/0-1/device_name": "a dock",
    f"{BUS}/0-2/unique_id": "far",
    f"{BUS}/0-2/device_name": "box-b",
    f"{BUS}/0-2/maxhopid": "19",
    **{f"{BUS}/0-2/{way}_speed": "20.0 Gb/s" for way in ("rx", "tx")},
    **{f"{BUS}/0-2/{way}_lanes": "2" for way in ("rx", "tx")},
    f"{BUS}/0-2.0/key": "network",
    f"{BUS}/0-2.0/driver": "-> ../thunderbolt-net",
    f"{BUS}/0-2.1/key": "tbverbs",
    f"{BUS}/0-2.1/driver": "-> ../thunderbolt_ibverbs",
    **{f"{OPTIONS}/{name}": "Y" for name in SWITCHES.split()},
    f"{OPTIONS}/roce_netdev": "eth0",
    SUMMARY: "data_wr_retransmit: 0\ndata_rx_rnr: 0",
    PEERS: peers(768),
    f"{DEVICE}/node_guid": "0200:5442:5852:4254",
    f"{DEVICE}/device/driver": "-> ../thunderbolt",
    f"{DEVICE}/device/numa_node": "0",
    f"{DEVICE}/ports/1/state": "4: ACTIVE",
    f"{DEVICE}/ports/1/gids/0": NO_GID,
    f"{DEVICE}/ports/1/gids/1": "0000:0000:0000:0000:0000:ffff:c000:0201",
    f"{DEVICE}/ports/1/gid_attrs/ndevs/1": "eth0",
    "sys/class/infiniband_verbs/uverbs0/ibdev": "usb4_rdma0",
    "dev/infiniband/uverbs0": "",
    "etc/libibverbs.d/usb4_rdma.driver": "driver usb4_rdma",
    f"{PROVIDERS}/libusb4_rdma-rdmav34.so": "",
    f"{PROVIDERS}/librxe-rdmav34.so": "",
}


def renamed(name: str, driver: str) -> Files:
    moved = {path.replace("usb4_rdma0", name): text for path, text in HEALTHY.items() if DEVICE in path}
    return {
        **moved,
        DEVICE: None,
        f"sys/class/infiniband/{name}/device/driver": f"-> ../{driver}",
        "sys/class/infiniband_verbs/uverbs0/ibdev": name,
    }


SMALL_MEMLOCK: Files = {"proc/self/limits": "Max locked memory         8388608   8388608   bytes"}
DEEP_IDLE: Files = {f"{CPU}/cpuidle/state3/name": "C3", f"{CPU}/cpuidle/state3/latency": "350"}
FEDORA: Files = {"etc/os-release": 'NAME="Fedora Linux"\nVERSION_ID=42\nID=fedora'}
EMPTY_SOCKET: Files = {
    "sys/class/net/eth1/device/driver": "-> ../igc",
    "sys/class/net/eth1/operstate": "down",
    "sys/class/net/eth1/flags": "0x1003",
    "sys/class/net/eth1/carrier_up_count": "0",
}
UNPLUGGED: Files = {**EMPTY_SOCKET, "sys/class/net/eth1/carrier_up_count": "1"}
MELLANOX: Files = {
    **renamed("rocep1s0", "mlx5_core"),
    "etc/libibverbs.d/mlx5.driver": "driver mlx5",
    f"{PROVIDERS}/libmlx5-rdmav34.so": "",
}

# Each fault, with the one finding that it must cause and some words of that.
FAULTS: list[tuple[Files, str, str]] = [
    ({"proc/sys/kernel/io_uring_disabled": "2"}, "warning io_uring", "io_uring_disabled=0"),
    (SMALL_MEMLOCK, "warning memlock", "only 8 MiB"),
    (SMALL_MEMLOCK, "warning memlock", "LimitMEMLOCK=infinity"),
    ({"sys/class/net/eth0/speed": "100"}, "warning speed", "100 Mb/s"),
    ({"sys/class/net/tb0/mtu": "1500"}, "warning mtu", "ip link set tb0 mtu 65520"),
    ({"sys/class/net/tb0/operstate": "down"}, "error interface", "ip link set tb0 up"),
    ({f"{BUS}/domain0/security": "none"}, "warning security", "firmware"),
    ({f"{BUS}/0-2": None}, "warning no-peer", "40 Gb/s cable"),
    ({f"{BUS}/0-2/unique_id": "near"}, "error loop", "both ends"),
    ({f"{BUS}/0-2/tx_speed": "10.0 Gb/s"}, "warning link-speed", "2 x 10 Gb/s in one direction"),
    ({f"{BUS}/0-2/rx_lanes": "1"}, "warning link-speed", "1 x 20 Gb/s"),
    ({f"{BUS}/0-2/vendor_name": "Apple Inc."}, "warning apple", "Mac"),
    ({f"{BUS}/0-2.1": None}, "warning peer-driver", "box-b"),
    ({f"{BUS}/0-2.1/driver": None}, "error service", "lanes=1"),
    ({f"{BUS}/0-2.1/driver": None, SUMMARY: "native_same_peer_multicable: limited"}, "error second-cable", "patches"),
    ({"sys/module": None}, "warning driver", "modprobe thunderbolt_ibverbs"),
    ({"sys/module": None, f"{BUS}/0-2.1/key": "tbverb2"}, "warning driver", "Secure Boot"),
    ({"sys/module": None, f"{BUS}/0-2.1": None, f"{BUS}/0-2.0/driver": None}, "error network", "thunderbolt-net"),
    ({f"{OPTIONS}/start_rings": "N", f"{OPTIONS}/register_verbs": "0"}, "error driver-options", "start_rings=1 register_verbs=1"),
    ({f"{OPTIONS}/roce_netdev": "(null)"}, "error roce-netdev", "not set"),
    ({f"{OPTIONS}/roce_netdev": "eth9"}, "error roce-netdev", "eth9, which does not exist"),
    ({f"{OPTIONS}/roce_netdev": "tb0"}, "warning roce-netdev", "pulling"),
    ({"proc/sys/kernel/osrelease": "6.8.0-45-generic"}, "warning kernel", "6.8.0"),
    ({SUMMARY: "data_rx_rnr: 0\ndata_wr_retransmit: 12"}, "warning driver-counters", "12 messages"),
    ({PEERS: peers(768, ready=0, error=-110)}, "error handshake", "other end"),
    ({PEERS: peers(768, ready=0, error=-110), SUMMARY: "native_same_peer_multicable: limited"}, "error handshake", "patches"),
    ({PEERS: peers(0)}, "error credits", "usb4_rdma0 the rail is wedged"),
    ({PEERS: peers(31, peer=3)}, "error credits", "rail 1 of peer 3"),
    ({PEERS: peers(32)}, "warning credits", "32 of its 768"),
    ({"sys/class/infiniband_verbs": None}, "error uverbs", "modprobe ib_uverbs"),
    ({"dev/infiniband": None}, "error device-node", "/dev/infiniband/uverbs0 is missing"),
    ({f"{PROVIDERS}/libusb4_rdma-rdmav34.so": None}, "error provider", "libusb4_rdma-rdmav*.so is missing"),
    ({"etc/libibverbs.d": None}, "error provider", "not registered"),
    ({f"{PROVIDERS}/librxe-rdmav34.so": None, f"{PROVIDERS}/librxe-rdmav57.so": ""}, "error provider-abi", "ABI 57"),
    (renamed("rocep0s13", "thunderbolt"), "error renamed", "udev"),
    ({f"{DEVICE}/ports/1/state": "1: DOWN"}, "warning port", "down"),
    ({f"{DEVICE}/ports/1/state": "2: INIT"}, "error port", "opensm"),
    ({f"{DEVICE}/ports/1/gids/1": NO_GID}, "error gid", "roce_netdev"),
    ({f"{DEVICE}/device/numa_node": "1"}, "warning numa", "--cpunodebind=1"),
    (MELLANOX, "warning mtu", "ip link set eth0 mtu 4200"),
    (UNPLUGGED, "warning interface", "eth1 it is down: it has no carrier"),
    ({"sys/class/net/tb0/operstate": "down", "sys/class/net/tb0/flags": "0x1003"}, "error interface", "plug its cable in"),
    (DEEP_IDLE, "warning idle-states", "C3, takes up to 350 us"),
    ({**DEEP_IDLE, f"{CPU}/power/pm_qos_resume_latency_us": "0"}, "warning idle-states", "linux-cpupower"),
    ({**FEDORA, **DEEP_IDLE}, "warning idle-states", "kernel-tools"),
    ({**FEDORA, "sys/class/net/tb0/mtu": "1500"}, "warning mtu", 'device show tb0)" ethernet.mtu 65520'),
    ({**FEDORA, "sys/class/net/tb0/operstate": "down"}, "error interface", "nmcli device connect tb0"),
    ({**FEDORA, **MELLANOX, f"{PROVIDERS}/libmlx5-rdmav34.so": None}, "error provider", "dnf reinstall libibverbs"),
]

# What looks like a fault and is none.
HARMLESS: dict[str, Files] = {
    "a socket never had a cable": EMPTY_SOCKET,
    "a port was switched off": {**UNPLUGGED, "sys/class/net/eth1/flags": "0x1002"},
    "Wi-Fi is out of reach": {**UNPLUGGED, "sys/class/net/eth1/wireless": ""},
    "the deep idle state is disabled": {**DEEP_IDLE, f"{CPU}/cpuidle/state3/disable": "1"},
    "the CPU may not sleep deeply": {**DEEP_IDLE, f"{CPU}/power/pm_qos_resume_latency_us": "n/a"},
    "a program keeps all CPUs from it": {**DEEP_IDLE, "dev/cpu_dma_latency": "\x14\0\0\0"},
    "huge pages are off": {"sys/kernel/mm/transparent_hugepage/enabled": "always madvise [never]"},
    "frames came after a queue pair closed": {SUMMARY: "data_rx_no_qp: 12"},
    "the driver took the cable's second rail only": {
        f"{BUS}/0-2.0/driver": None,
        f"{BUS}/0-2.1/driver": None,
        f"{BUS}/0-2.2/key": "tbverb1",
        f"{BUS}/0-2.2/driver": "-> ../thunderbolt_ibverbs",
        SUMMARY: "native_same_peer_multicable: limited",
    },
    "the only service is a later rail": {f"{BUS}/0-2.1/key": "tbverb3"},
    "a rail has lost a few credits": {PEERS: peers(384)},
    "a rail is still coming up": {PEERS: peers(0, ready=0)},
    "a rail came up after a timeout": {PEERS: peers(768, error=-110)},
    "the peers file has another format": {PEERS: "tx_credits=0/768\npeer\n  rail=\n  rail=0x0 data_ready=1\n tx_credits=0"},
}


class Doctor(ToolTest):
    def machine(self, changes: Files) -> Path:
        root = self.folder()
        for name, text in [*HEALTHY.items(), *changes.items()]:
            path = root / name
            if path.is_dir():
                shutil.rmtree(path)
            path.unlink(missing_ok=True)
            path.parent.mkdir(parents=True, exist_ok=True)
            if text is not None and text.startswith("-> "):
                path.symlink_to(text[3:])
            elif text is not None:
                path.write_text(text + "\n", errors="surrogateescape")
        return root

    def test_a_healthy_machine_passes_and_is_left_as_it_was(self) -> None:
        root = self.machine({})
        before = {path: path.lstat().st_mtime_ns for path in root.rglob("*")}
        output = self.succeeds("doctor", "--strict", "--root", root)
        self.assertIn("cable 0-2 to box-b: 2 x 20 Gb/s", output)
        self.assertIn("usb4_rdma0: active, GID 1", output)
        self.assertIn("0 errors, 0 warnings", output)
        self.assertEqual({path: path.lstat().st_mtime_ns for path in root.rglob("*")}, before)

    def test_each_fault_gives_one_finding_with_a_fix(self) -> None:
        for changes, expected, words in FAULTS:
            with self.subTest(expected):
                done = self.start("doctor", "--json", "--root", self.machine(changes)).wait()
                found = [each for each in json.loads(done.stdout)["findings"] if each["level"] != "ok"]
                self.assertEqual([f"{each['level']} {each['check']}" for each in found], [expected])
                self.assertIn(words, " ".join(found[0].values()))
                self.assertTrue(found[0]["fix"])
                self.assertEqual(done.returncode, int(expected.startswith("error")))

    def test_what_is_harmless_gives_no_warning(self) -> None:
        for name, changes in HARMLESS.items():
            with self.subTest(name):
                self.succeeds("doctor", "--strict", "--root", self.machine(changes))

    def finding(self, check: str, *arguments: object, **variables: str) -> str:
        """The worst finding of one check, as one line."""
        found = json.loads(self.start("doctor", "--json", *arguments, env=variables).wait().stdout)["findings"]
        return min(" ".join(each.values()) for each in found if each["check"] == check)

    def test_a_key_that_is_missing_or_open_is_an_error_and_the_fix_mends_it(self) -> None:
        config = self.folder() / "it's $(here)"
        key = config / "usbrdma/key"
        user = {"XDG_CONFIG_HOME": str(config)}
        self.assertRegex(self.finding("key", **user), "^ok .*none at|without sudo")
        self.assertRegex(self.finding("key", USBRDMA_KEY_FILE=str(key)), "^error .*No such file.*usbrdma keygen")
        self.succeeds("keygen", env=user)
        healthy = self.finding("key", **user)
        key.chmod(0o644)
        fix = re.fullmatch("error .*open to every user.*`. (chmod .*), and make .*", self.finding("key", **user))
        assert fix
        subprocess.run(["sh", "-c", fix[1]], check=True)
        self.assertEqual(self.finding("key", USBRDMA_KEY_FILE=str(key)), healthy)
        key.unlink()
        self.succeeds("keygen", env=user)
        self.assertNotEqual(self.finding("key", **user), healthy)

    def test_lanes_are_compared_with_what_the_machine_has(self) -> None:
        root = self.machine({})
        for lanes, expected in [
            ("tcp:tb0, verbs:usb4_rdma0,verbs,shm", "^ok"),
            ("tcp:tb0,tcp:tb1", "^warning .*'tcp:tb1' matches nothing"),
            ("tcp:thunderbolt0", "^error .*no channel can open.*tcp:tb0, verbs:usb4_rdma0"),
            ("verbs:tb0", "^error"),
            ("tcp,rdma", "^error .*'rdma'.* not a kind"),
            ("tcp,", "^error .*''"),
        ]:
            self.assertRegex(self.finding("lanes", "--root", root, USBRDMA_LANES=lanes), expected)

    def test_a_pulled_cable_is_found_at_both_ends(self) -> None:
        hosts = self.hosts("up", "open", "open")
        hosts("pull", 1)
        for host, words in enumerate(["it is switched off", "it has no carrier"]):
            output = self.start("doctor", prefix=hosts.on(host)).wait().stdout
            self.assertEqual(re.findall("warning +(cable.*)", output), [f"cable1: it is down: {words}"])

    def test_a_busy_rail_with_no_credits_left_is_not_wedged(self) -> None:
        root = self.machine({PEERS: peers(0)})
        finished = threading.Event()

        def return_credits() -> None:
            returned = 4096
            while not finished.wait(0.25):
                returned += 32
                (root / "next").write_text(peers(0, returned))
                (root / "next").replace(root / PEERS)

        peer = threading.Thread(target=return_credits)
        peer.start()
        self.addCleanup(peer.join)
        self.addCleanup(finished.set)
        self.assertIn("no rail is wedged", self.succeeds("doctor", "--strict", "--root", root))

    def test_without_debugfs_the_rails_are_reported_as_not_checked(self) -> None:
        output = self.succeeds("doctor", "--strict", "--root", self.machine({"sys/kernel/debug": None}))
        self.assertIn("not checked", output)
        self.assertNotIn("no rail is wedged", output)

    def test_a_small_memlock_limit_matters_only_with_rdma_and_fails_only_if_strict(self) -> None:
        self.fails(1, "", "doctor", "--strict", "--root", self.machine(SMALL_MEMLOCK))
        root = self.machine({**SMALL_MEMLOCK, "sys/class/infiniband": None})
        self.assertIn("channels use TCP", self.succeeds("doctor", "--strict", "--root", root))

    def test_the_name_of_a_peer_stays_text(self) -> None:
        root = self.machine({f"{BUS}/0-2/device_name": '"\x1b[2J\udcff'})
        self.assertIn(r'"\x1b[2J', self.succeeds("doctor", "--root", root))
        self.assertIn('"\x1b[2J', str(json.loads(self.succeeds("doctor", "--json", "--root", root))).replace(r"\x1b", "\x1b"))

    def test_a_folder_that_is_no_machine_does_not_pass(self) -> None:
        self.fails(1, "holds no sysfs", "doctor", "--root", self.folder())
        self.fails(2, "does not exist", "doctor", "--root", "/no/such/folder")

    def test_the_running_system_is_asked_for_io_uring_and_shows_its_cables(self) -> None:
        hosts = self.hosts("up", "open")
        done = self.start("doctor", "--json", prefix=hosts.on(0)).wait()
        subjects = {each["subject"] for each in json.loads(done.stdout)["findings"]}
        self.assertLessEqual({"io_uring", "memlock", "cable0"}, subjects)

    def test_interfaces_that_share_a_subnet_get_the_settings_that_they_need(self) -> None:
        hosts = self.hosts("up", "open", "open")

        def findings_after(*settings: str) -> dict[str, str]:
            hosts("exec", 0, "sysctl", "-qw", *settings)
            done = self.start("doctor", "--json", prefix=hosts.on(0)).wait()
            found = json.loads(done.stdout)["findings"]
            return {each["check"]: each["fix"] for each in found if each["subject"] == "cable0, cable1"}

        self.assertEqual(findings_after("net.ipv4.conf.all.arp_ignore=0", "net.ipv4.conf.all.rp_filter=1"), {})
        for cable in 0, 1:
            hosts("exec", 0, "ip", "address", "add", f"169.254.{cable}.1/16", "dev", f"cable{cable}")
            hosts("exec", 0, "ip", "address", "add", f"fe80::{cable}/64", "dev", f"cable{cable}")
        strict = (f"net.ipv4.conf.cable{cable}.rp_filter=1" for cable in (0, 1))
        self.assertEqual(findings_after(*strict), {"subnet": ""})
        fixes = findings_after("net.ipv6.conf.all.disable_ipv6=1")
        self.assertEqual(fixes.keys(), {"arp", "rp-filter"})
        advice = [word.rstrip(",") for fix in fixes.values() for word in fix.split() if word.startswith("net.")]
        self.assertEqual(findings_after(*advice), {"subnet": ""})
