from tool import ToolTest


class Keygen(ToolTest):
    def test_an_existing_file_is_kept(self) -> None:
        key = self.folder() / "key"
        self.succeeds("keygen", key)
        first = key.read_text()
        self.fails(1, "File exists", "keygen", key)
        self.assertEqual(key.read_text(), first)

    def test_a_missing_name_or_folder_is_reported(self) -> None:
        self.fails(2, "FILE", "keygen")
        self.fails(1, "No such file", "keygen", self.folder() / "absent/key")

    def test_only_callers_with_the_key_are_served(self) -> None:
        ours, theirs = self.folder() / "ours", self.folder() / "theirs"
        self.succeeds("keygen", ours)
        self.succeeds("keygen", theirs)
        listener = self.start("bench", "--listen", "127.0.0.1:0", env={"USBRDMA_KEY_FILE": str(ours)})
        call = ["bench", listener.expect(r"^listening on (.*)")[1], "--seconds", "0.05"]
        self.fails(1, "key", *call)
        self.fails(1, "key", *call, env={"USBRDMA_KEY_FILE": str(theirs)})
        self.assertIn("verified", self.succeeds(*call, env={"USBRDMA_KEY_FILE": str(ours)}))

    def test_a_listener_does_not_start_with_a_bad_key(self) -> None:
        for path in ("", str(self.folder() / "absent"), __file__):
            self.fails(1, "USBRDMA_KEY_FILE", "bench", "--listen", "127.0.0.1:0",
                       env={"USBRDMA_KEY_FILE": path})
