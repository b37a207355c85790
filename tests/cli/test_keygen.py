from tool import ToolTest


class Keygen(ToolTest):
    def test_an_existing_file_is_kept(self) -> None:
        key = self.folder() / "key"
        self.succeeds("keygen", key)
        first = key.read_text()
        self.fails(1, "File exists", "keygen", key)
        self.assertEqual(key.read_text(), first)

    def test_an_empty_name_or_a_missing_folder_is_reported(self) -> None:
        self.fails(1, "No such file", "keygen", "")
        self.fails(1, "cannot make /dev/null/usbrdma: Not a directory", "keygen")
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

    def test_the_default_key_is_private_and_never_replaced(self) -> None:
        home = self.folder() / "a home"
        for config, key in [("", home / ".config/usbrdma/key"), (str(home / "x"), home / "x/usbrdma/key")]:
            user = {"HOME": str(home), "XDG_CONFIG_HOME": config}
            self.assertIn(str(key), self.succeeds("keygen", env=user))
            self.assertEqual([path.stat().st_mode & 0o777 for path in (key, key.parent)], [0o600, 0o700])
            self.fails(1, "File exists", "keygen", env=user)

    def test_the_default_key_is_used_unless_the_variable_or_the_flag_says_otherwise(self) -> None:
        config, store = self.folder(), self.folder()
        (store / "model").write_text("weights")
        user = {"XDG_CONFIG_HOME": str(config)}
        self.succeeds("keygen", env=user)
        self.succeeds("keygen", config / "other")

        def pull_from_a_new_store(*flags: str) -> list[object]:
            server = self.start("serve", store, "--listen", "127.0.0.1:0", *flags, env=user)
            return ["pull", server.expect(r" on (.*)")[1], "model", "--cache", self.folder(), "--cache-size", "1M"]

        pull = pull_from_a_new_store()
        self.fails(1, "key", *pull)
        self.fails(1, "key", *pull, "--no-key", env=user)
        self.fails(1, "key", *pull, env={**user, "USBRDMA_KEY_FILE": str(config / "other")})
        self.succeeds(*pull, env=user)
        self.succeeds(*pull, "--no-key", env={"USBRDMA_KEY_FILE": str(config / "usbrdma/key")})

        pull = pull_from_a_new_store("--no-key")
        self.fails(1, "key", *pull, env=user)
        self.succeeds(*pull, "--no-key", env=user)

    def test_a_bad_default_key_stops_every_command_that_is_not_told_to_do_without(self) -> None:
        config = self.folder()
        user = {"XDG_CONFIG_HOME": str(config)}
        self.succeeds("keygen", env=user)
        (config / "usbrdma/key").chmod(0o644)
        for command in [
            ("bench", "--listen", "127.0.0.1:0"),
            ("serve", config, "--listen", "127.0.0.1:0"),
            ("tunnel", "--serve", "127.0.0.1:0", "--to", "127.0.0.1:1"),
        ]:
            self.fails(1, "open to every user", *command, env=user)
            self.start(*command, "--no-key", env=user).expect("on 127.0.0.1:")
        self.fails(1, "open to every user", "topo", env=user)
        self.fails(1, "only rank", "topo", "--no-key", env=user)
