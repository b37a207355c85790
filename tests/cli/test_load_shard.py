import os
import subprocess

from model_files import MIB, ModelTest, write_noise


class LoadShardTest(ModelTest):
    def test_the_example_loads_its_share(self) -> None:
        contents = write_noise(self.here / "m/w", 3 * MIB + 3).read_bytes()
        address = self.start("serve", self.here, "--listen", "127.0.0.1:0").expect(r" on (\S+)$")[1]
        command = [os.environ["USBRDMA_LOAD_SHARD"], address, "m", "1", "3"]
        share = contents[MIB + 1 : 2 * MIB + 2]
        self.assertEqual(subprocess.check_output(command, text=True, timeout=120),
                         f"w: {len(share)} bytes, which sum to {sum(share)}\n")
