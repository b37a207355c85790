"""`sync` and `serve` on caches that the real huggingface_hub has made, and then reads."""

import hashlib
import http.server
import subprocess
import sys
import threading
from pathlib import Path

import huggingface_hub
import torch
from huggingface_hub.utils._shared_blobs import publish_blob_to_shared_store
from support import ROOT, TOOL, Case, on_host
from test_torch import save_small_llama
from transformers import AutoModelForCausalLM

sys.path.append(str(ROOT / "tests/cli"))
from ssh_hosts import ssh_servers

DOWNLOAD = """
import sys, huggingface_hub
for name in sys.argv[1:]:
    huggingface_hub.hf_hub_download("org/small", name)
"""
LOAD = """
import torch, transformers
transformers.AutoTokenizer.from_pretrained("org/small")
torch.save(transformers.AutoModelForCausalLM.from_pretrained("org/small").state_dict(), "loaded")
"""


class Hub(http.server.BaseHTTPRequestHandler):
    """As much of the Hub as a download needs. It offers the files of `server.folder`."""

    def do_HEAD(self):
        file = self.server.folder / Path(self.path).name
        self.contents = file.read_bytes() if file.is_file() else b""
        self.send_response(200 if file.is_file() else 404)
        self.send_header("X-Repo-Commit", "c" * 40)
        self.send_header("ETag", hashlib.sha256(self.contents).hexdigest())
        self.send_header("Content-Length", str(len(self.contents)))
        self.end_headers()

    def do_GET(self):
        self.do_HEAD()
        self.wfile.write(self.contents)

    def log_message(self, *_):
        pass


class Caches(Case):
    def setUp(self):
        """The weights are in the shared blobs, as after a download through Xet. The rest is not."""
        super().setUp()
        self.weights = save_small_llama(self.folder / "published").state_dict()
        hub = self.enterContext(http.server.HTTPServer(("127.0.0.1", 0), Hub))
        hub.folder = self.folder / "published"
        threading.Thread(target=hub.serve_forever).start()
        self.addCleanup(hub.shutdown)
        self.cache = self.folder / "cache"
        self.finish(self.start(
            sys.executable, "-c", DOWNLOAD, *(each.name for each in hub.folder.iterdir()), HF_HUB_OFFLINE=0,
            HF_ENDPOINT=f"http://127.0.0.1:{hub.server_port}", HF_HOME=self.folder, HF_HUB_CACHE=self.cache,
            no_proxy="*"))
        blob = next(self.cache.glob("*/snapshots/*/model.safetensors")).resolve()
        self.assertTrue(publish_blob_to_shared_store(
            blob_path=str(blob), xet_hash="ab" * 32, cache_dir=self.cache, expected_size=blob.stat().st_size))

    def assert_weights(self, loaded):
        torch.testing.assert_close(loaded, self.weights, rtol=0, atol=0)

    def test_a_synced_model_loads_offline_by_its_name(self):
        self.make_hosts("up", "open")
        ssh = self.enterContext(ssh_servers(self.folder, on_host, {1: "10.88.0.2"}, TOOL))
        self.finish(self.start(*on_host(0), TOOL, "sync", "org/small", "--to", "box-1", "--ssh", ssh,
                               HF_HUB_CACHE=self.cache))
        [original] = huggingface_hub.scan_cache_dir(self.cache).repos
        self.cache.rename(self.folder / "gone")
        self.finish(self.start("env", "-i", f"HOME={self.folder}/home1", "HF_HUB_OFFLINE=1", sys.executable, "-Bc", LOAD))
        self.assert_weights(torch.load(self.folder / "loaded"))

        copied = huggingface_hub.scan_cache_dir(self.folder / "home1/.cache/huggingface/hub")
        self.assertEqual(copied.warnings, [])
        self.assertEqual([(each.repo_id, each.size_on_disk, list(each.refs)) for each in copied.repos],
                         [("org/small", original.size_on_disk, ["main"])])

    def test_a_served_cache_is_listed_and_pulled_by_name(self):
        server = self.enterContext(subprocess.Popen([TOOL, "serve", self.cache, "--listen", "127.0.0.1:0"],
                                                    stdout=subprocess.PIPE, text=True))
        self.addCleanup(server.kill)
        address = server.stdout.readline().split()[-1]
        self.assertRegex(self.finish(self.start(TOOL, "list", address))[0], r"^.* KiB  org/small\n$")
        [path] = self.finish(self.start(TOOL, "pull", address, "org/small", "--cache", "pulled", "--cache-size", "1G"))
        self.assert_weights(AutoModelForCausalLM.from_pretrained(path.strip()).state_dict())
