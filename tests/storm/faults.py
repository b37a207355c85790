"""Draws waves of faults, and inflicts them on a network whose ranks are at work."""

import time
from collections.abc import Callable
from random import Random

from network import Addressing, Cable, Network
from ranks import PEER_TIMEOUT, Failure, Ranks, note

Repair = Callable[[], None]
# A wave pauses for under 2 s in all. The ranks need the rest of the peer timeout to find each other.
LONGEST_OUTAGE = PEER_TIMEOUT * 0.6


class Overloaded(Exception):
    """The test itself was so slow that ranks may rightly have given each other up."""


class Faults:
    """What is drawn never depends on timing, so a seed always gives the same faults."""

    def __init__(self, random: Random, network: Network, ranks: Ranks) -> None:
        self.random = random
        self.network = network
        self.ranks = ranks
        self.usable = list(network.cables)

    def wave(self) -> None:
        """Faults in quick succession, which the ranks must get over."""
        began = time.monotonic()
        self.break_and_repair()
        outage = time.monotonic() - began
        try:
            self.ranks.expect_progress()
        except Failure as failure:
            if outage > LONGEST_OUTAGE:
                raise Overloaded(f"{failure}, but the faults and repairs took {outage:.1f} s") from None
            raise

    def break_and_repair(self) -> None:
        random = self.random
        if random.random() < 0.4:
            self.compute()
        if random.random() < 0.4:
            link = random.choice(self.usable).hosts
            victims = [cable for cable in self.usable if cable.hosts == link]
        else:
            victims = random.sample(self.usable, random.randint(1, min(3, len(self.usable))))
        repairs = []
        for cable in victims:
            time.sleep(random.choice([0, 0, 0.02, 0.1]))
            fault = random.choice([self.pull, self.mute, self.delete, self.rename])
            repair = fault(cable)
            if repair and random.random() < 0.35 and self.is_spare(cable):
                note(f"cable {cable.number} stays out")
                self.usable.remove(cable)
            elif repair:
                repairs.append((cable, repair))
        if random.random() < 0.3:
            self.reset()
        time.sleep(random.choice([0, 0.1, 0.4, 1]))
        random.shuffle(repairs)
        for cable, repair in repairs:
            repair()
            note(f"repaired {cable}")

    def is_spare(self, cable: Cable) -> bool:
        """Whether the other cables join all ranks, if need be through relays."""
        others = [other.hosts for other in self.usable if other is not cable]
        reached = {0}
        for _ in range(self.network.size):
            reached |= {host for hosts in others if not reached.isdisjoint(hosts) for host in hosts}
        return cable.addressing is not Addressing.LAN and reached >= set(range(self.network.size))

    def pull(self, cable: Cable) -> Repair | None:
        port = self.random.choice(cable.ports)
        note(f"pull cable {cable.number} at host {port.host}")
        self.network.set_down(port)
        return lambda: self.network.set_up(cable, port)

    def mute(self, cable: Cable) -> Repair | None:
        ports = self.random.sample(cable.ports, self.random.randint(1, 2))
        note(f"mute cable {cable.number} towards hosts {[port.host for port in ports]}")

        def set_muted(muted: bool) -> None:
            for port in ports:
                self.network.filter(cable, port, muted)

        set_muted(True)
        return lambda: set_muted(False)

    def delete(self, cable: Cable) -> Repair | None:
        note(f"delete cable {cable.number}")
        self.network.delete(cable)
        return lambda: self.network.create(cable)

    def rename(self, cable: Cable) -> Repair | None:
        for port in self.random.sample(cable.rank_ports, self.random.randint(1, len(cable.rank_ports))):
            self.network.rename(cable, port)
        note(f"renamed {cable}")
        return None

    def reset(self) -> None:
        host = self.random.randrange(self.network.size)
        note(f"reset the connections of host {host}")
        self.network.reset_connections(host)

    def compute(self) -> None:
        rank = self.random.choice(self.ranks.all)
        seconds = self.random.choice([0.05, 0.3, 0.3, 1, 2, PEER_TIMEOUT + 1])
        note(f"rank {rank.number} computes for {seconds} s")
        rank.tell(f"compute {round(seconds * 1000)}")
