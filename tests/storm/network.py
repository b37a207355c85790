"""Draws a network of hosts and cables, builds it from namespaces, and changes it."""

import enum
import itertools
import subprocess
from dataclasses import dataclass
from pathlib import Path
from random import Random

CABLES = str(Path(__file__).resolve().parents[2] / "scripts/cables")
BED = "storm"
FAST_MBIT = 120
SLOW_MBIT = 20


class Addressing(enum.Enum):
    OWN_SUBNET = "10.88.{cable}.{end}/30"
    PEER = "10.9.{cable}.{end} peer 10.9.{cable}.{other}/32"
    SHARED_SUBNET = "10.77.{cable}.{end}/16"
    LINK_LOCAL_4 = "169.254.{cable}.{end}/16"
    OWN_SUBNET_6 = "fd00:{cable}::{end}/64"
    LINK_LOCAL_6 = "fe80::{cable}:{end}/64"
    LAN = "192.0.2.{cable}/24"


@dataclass(eq=False)
class Port:
    host: int
    mtu: int
    name: str = ""  # Empty while the interface does not exist.


@dataclass(eq=False)
class Cable:
    """One of the LAN has its second port in the switch."""

    number: int
    ports: tuple[Port, Port]
    addressing: Addressing
    mbit: int
    largest_packet: int | None = None  # Larger ones vanish.

    @property
    def hosts(self) -> tuple[int, int]:
        return self.ports[0].host, self.ports[1].host

    @property
    def rank_ports(self) -> tuple[Port, ...]:
        return self.ports[:1] if self.addressing is Addressing.LAN else self.ports

    def address(self, port: Port, addressing: Addressing | None = None) -> str:
        end = 1 + self.ports.index(port)
        return (addressing or self.addressing).value.format(cable=self.number, end=end, other=3 - end)

    def __str__(self) -> str:
        ends = " to ".join(f"{port.host}:{port.name} (MTU {port.mtu})" for port in self.ports)
        limit = f", drops packets over {self.largest_packet}" if self.largest_packet else ""
        return f"cable {self.number}: {ends}, {self.addressing.name}, {self.mbit} Mbit/s{limit}"


def run(*command: object, lines: str = "") -> None:
    done = subprocess.run(list(map(str, command)), input=lines, text=True, capture_output=True)
    if done.returncode != 0:
        raise RuntimeError(f"{done.args} failed on {lines!r}: {done.stderr}")


def inside(host: int) -> list[str]:
    """What goes before a command that is to run on `host`."""
    return ["nsenter", f"--net=/run/netns/{BED}-{host}"]


def ip(host: int, *lines: str) -> None:
    run(*inside(host), "ip", "-batch", "-", lines="\n".join(lines))


def draw_shape(random: Random) -> tuple[str, list[tuple[int, int]]]:
    """Returns a name, and the hosts of each cable. Every host but 0 has a cable to an earlier one."""
    name = random.choice(["pair", "pair", "pair", "chain", "ring", "ring", "star", "mesh"])
    if name == "pair":
        return name, [(0, 1)] * random.randint(1, 4)
    size = random.randint(3, 5 if name == "ring" else 4)
    chain = list(itertools.pairwise(range(size)))
    links = {
        "chain": chain,
        "ring": [*chain, (0, size - 1)],
        "star": [(0, host) for host in range(1, size)],
        "mesh": list(itertools.combinations(range(size), 2)),
    }[name]
    return name, [link for link in links for _ in range(random.choice([1, 1, 2]))]


class Network:
    """Hosts 0 to `size` - 1 have a rank each, and host `size` is the switch."""

    def __init__(self, random: Random) -> None:
        self.shape, links = draw_shape(random)
        self.size = 1 + max(far for _, far in links)
        self.has_ipv6 = random.random() < 0.5
        self.containers = random.choice([0, 0, 0, 15, 40])
        self.cables: list[Cable] = []
        self._indexes = itertools.count(5000)

        kinds = [Addressing.OWN_SUBNET, Addressing.PEER, Addressing.SHARED_SUBNET, Addressing.LINK_LOCAL_4]
        if self.has_ipv6:
            kinds += [Addressing.OWN_SUBNET_6, Addressing.LINK_LOCAL_6]
        kinds = random.sample(kinds, random.choice([1, 1, 2, 3]))
        for near, far in links:
            mtus = random.choice([(1500, 1500), (9000, 9000), (9000, 9000), (65520, 65520), (9000, 1500)])
            cable = self._add(Port(near, mtus[0]), Port(far, mtus[1]), random.choice(kinds), FAST_MBIT)
            if random.random() < 0.15:
                cable.largest_packet = random.choice([size for size in (1400, 1500, 4000) if size < min(mtus)])
        if random.random() < 0.25:
            random.choice(self.cables).mbit = SLOW_MBIT
        if random.random() < 0.3:
            for host in range(self.size):
                self._add(Port(host, 1500), Port(self.size, 1500), Addressing.LAN, SLOW_MBIT)

    def _add(self, near: Port, far: Port, addressing: Addressing, mbit: int) -> Cable:
        self.cables.append(Cable(len(self.cables) + 1, (near, far), addressing, mbit))
        return self.cables[-1]

    def __str__(self) -> str:
        return (f"a {self.shape} of {self.size}, {'with' if self.has_ipv6 else 'without'} IPv6, "
                f"with {self.containers} containers on each host")

    def build(self, random: Random) -> None:
        run(CABLES, BED, "hosts", self.size + 1)
        ip(self.size, "link add switch up type bridge")
        for host in range(self.size):
            # The manual asks for this where interfaces share a subnet.
            run(*inside(host), "sysctl", "-qw", "net.ipv4.conf.all.rp_filter=2")
            if self.containers:
                run(CABLES, BED, "containers", host, self.containers)
        for cable in random.sample(self.cables, len(self.cables)):
            self.create(cable)

    def coordinator_for(self, host: int) -> str:
        """An address of a neighbour that is nearer to host 0."""
        if host == 0:
            return "[::]:7471" if self.has_ipv6 else "0.0.0.0:7471"
        cable = next(cable for cable in self.cables if cable.hosts[1] == host)
        address = cable.address(cable.ports[0]).split()[0].split("/")[0]
        if cable.addressing is Addressing.LINK_LOCAL_6:
            address += f"%{cable.ports[1].name}"
        return f"[{address}]:7471" if ":" in address else f"{address}:7471"

    def _free_name(self, host: int) -> str:
        """The first that is free, as the kernel chooses, so one cable may get the name that another had."""
        taken = {port.name for cable in self.cables for port in cable.ports if port.host == host}
        names = (f"{stem}{number}" for stem in ("usb", "eth") for number in range(8))
        return next(name for name in names if name not in taken)

    def create(self, cable: Cable) -> None:
        ends = []
        for end, port in enumerate(cable.ports):
            port.name = self._free_name(port.host)
            # A packet limit would otherwise apply to many packets that travel as one.
            singly = "gso_max_segs 1" if cable.largest_packet else ""
            # When both ends have the same index, the kernel takes up to a second to report their carrier.
            ends.append(f"name {port.name} index {next(self._indexes)} netns {BED}-{port.host} mtu {port.mtu} "
                        f"address 02:00:00:00:{cable.number:02x}:{end:02x} {singly}")
        run("ip", *f"link add {ends[0]} type veth peer {ends[1]}".split())
        for port in cable.ports:
            shaper = f"qdisc add dev {port.name} root tbf rate {cable.mbit}mbit burst 96kb latency 50ms"
            run(*inside(port.host), "tc", *shaper.split())
            if cable.largest_packet:
                self.filter(cable, port)
            self.set_up(cable, port, f"link set {port.name} addrgenmode none")

    def delete(self, cable: Cable) -> None:
        ip(cable.hosts[0], f"link delete {cable.ports[0].name}")
        for port in cable.ports:
            port.name = ""
            if cable.largest_packet:
                self.filter(cable, port)

    def set_down(self, port: Port) -> None:
        ip(port.host, f"link set {port.name} down")

    def set_up(self, cable: Cable, port: Port, *first: str) -> None:
        """Also gives it its addresses, since an interface that goes down loses those of IPv6."""
        if port not in cable.rank_ports:
            ip(port.host, *first, f"link set {port.name} master switch up")
            return
        addresses = {cable.address(port)}
        if self.has_ipv6:
            addresses.add(cable.address(port, Addressing.LINK_LOCAL_6))
        ip(port.host, *first, f"link set {port.name} up",
           *(f"address replace {each} dev {port.name} {'nodad' if ':' in each else ''}" for each in sorted(addresses)))

    def rename(self, cable: Cable, port: Port) -> None:
        old, port.name = port.name, self._free_name(port.host)
        self.set_up(cable, port, f"link set {old} down", f"link set {old} name {port.name}")
        if cable.largest_packet:
            self.filter(cable, port)

    def filter(self, cable: Cable, port: Port, muted: bool = False) -> None:
        """Drops what reaches `port`: everything if `muted`, and otherwise what the cable cannot carry."""
        table = f"table netdev cable{cable.number}"
        rules = f"add {table}\ndelete {table}\n"
        if port.name and (muted or cable.largest_packet):
            match = "" if muted else f"meta length gt {cable.largest_packet}"
            rules += f"{table} {{ chain in {{ type filter hook ingress device {port.name} priority 0; {match} drop; }}; }}\n"
        run(*inside(port.host), "nft", "-f", "-", lines=rules)

    def reset_connections(self, host: int) -> None:
        run(*inside(host), "ss", "--kill", "--tcp", "--numeric", "state", "established")
