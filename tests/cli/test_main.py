import re

from tool import ToolTest


class Main(ToolTest):
    def test_version_is_printed(self) -> None:
        self.assertRegex(self.succeeds("--version"), r"^usbrdma \d+\.\d+\.\d+\n$")

    def test_every_command_has_help(self) -> None:
        overview = self.succeeds("--help")
        self.assertIn("USBRDMA_LANES", overview)
        for command in re.findall(r"^  ([a-z]+)  ", overview, re.MULTILINE):
            self.assertIn(f"Usage: usbrdma {command}", self.succeeds(command, "--help"))

    def test_help_prints_what_the_flag_does(self) -> None:
        for command in [(), ("sync",), ("help",)]:
            self.assertEqual(self.succeeds("help", *command), self.succeeds(*command, "--help"))
        self.fails(2, "fly not in {bench,", "help", "fly")

    def test_no_command_shows_the_usage_and_fails(self) -> None:
        self.fails(2, "Usage: usbrdma")

    def test_an_unknown_command_is_named_without_its_control_characters(self) -> None:
        self.fails(2, r"fly\x1b[2J", "fly\x1b[2J")

    def test_output_that_cannot_be_written_is_an_error(self) -> None:
        self.fails(1, "standard output", "--version", prefix=["sh", "-c", '"$@" >/dev/full', "sh"])
