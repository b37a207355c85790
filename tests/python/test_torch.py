"""The backend under the real PyTorch, beside Gloo."""

import subprocess
import sys

import torch
from support import JOBS, ROOT, STORE_PORT, TOOL, Case, cables, on_host


def save_small_llama(folder):
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

    torch.manual_seed(0)
    shape = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=64, initializer_range=0.3, eos_token_id=None, **shape))
    model.save_pretrained(folder)
    words = Tokenizer(models.WordLevel({f"w{number}": number for number in range(64)}, "w0"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(folder)
    return model


def add_lan_for_the_store(hosts):
    """A switch in host 0, through which no connection passes but those to the store."""

    def run(host, *command):
        subprocess.run([*on_host(host), *command], check=True)

    run(0, "ip", "link", "add", "lan", "type", "bridge")
    for host in range(hosts):
        if host > 0:
            run(0, *f"ip link add port{host} up master lan type veth peer name lan netns py-{host}".split())
        run(host, *f"ip address add 192.0.2.{host + 1}/24 dev lan".split())
        run(host, "ip", "link", "set", "lan", "up")
        rule = f"iifname lan tcp dport != {STORE_PORT} tcp flags & (syn|ack) == syn reject with tcp reset"
        run(host, "nft", f"table inet lan {{ chain out {{ type filter hook input priority 0; {rule}; }}; }}")


class Backend(Case):
    def results_of(self, job, size, ours):
        """Each rank's results with our backend, and with Gloo."""
        outputs = self.finish(*ours(JOBS / job, "usbrdma", self.folder))
        self.finish(*self.with_variables(size, JOBS / job, "gloo", self.folder))
        load = lambda backend: [torch.load(self.folder / f"{backend}-{rank}.pt") for rank in range(size)]  # noqa: E731
        return load("usbrdma"), load("gloo"), outputs

    def compare_collectives(self, size, ours):
        found, expected, outputs = self.results_of("collectives.py", size, ours)
        for own, gloo in zip(found, expected, strict=True):
            compared = {name: value for name, value in gloo.items() if value is not None}
            self.assertEqual({name.split()[0] for name in compared}, {name.split()[0] for name in own})
            torch.testing.assert_close({name: own[name] for name in compared}, compared)
        return outputs

    def test_two_hosts_get_what_gloo_gives_also_while_a_cable_is_pulled(self):
        self.make_hosts("up", "open", "open")
        self.compare_collectives(2, lambda *job: self.with_torchrun(2, "10.88.1.1", *job))

    def test_three_ranks_with_plain_variables_get_what_gloo_gives(self):
        self.compare_collectives(3, lambda *job: self.with_variables(3, *job))

    def test_a_ring_of_four_gets_what_gloo_gives_also_while_a_cable_is_pulled(self):
        self.make_hosts("ring", 4)
        add_lan_for_the_store(4)
        outputs = self.compare_collectives(4, lambda *job: self.with_torchrun(4, "192.0.2.1", *job))
        self.assertIn("links: [True, False, True]", outputs[0])

    def test_decoding_and_training_give_what_gloo_gives_also_while_a_cable_is_pulled(self):
        save_small_llama(self.folder / "model")
        self.make_hosts("up", "open", "open")
        cables("add", 2, 0, 1)
        found, expected, _ = self.results_of("models.py", 2, lambda *job: self.with_torchrun(2, "10.88.2.1", *job))
        torch.testing.assert_close(found, expected, rtol=0, atol=0)

    def test_the_example_generates_what_one_process_does(self):
        model = save_small_llama(self.folder / "model")
        tokens = model.generate(torch.tensor([[7, 8]]), max_new_tokens=32, do_sample=False)[0]
        self.make_hosts("up", "open")
        ranks = self.with_torchrun(2, "10.88.0.1", ROOT / "examples/tensor_parallel_llama.py", "model", "w7 w8")
        self.assertIn(" ".join(f"w{token}" for token in tokens), self.finish(*ranks)[0])

    def test_mistakes_faults_forks_and_exits(self):
        self.finish(*self.with_variables(3, JOBS / "faults.py"), statuses=[0, 0, -9])

    def test_the_key_applies_and_importing_torch_loads_no_extension(self):
        job = "import sys, torch.distributed as d; assert 'usbrdma' not in sys.modules; d.init_process_group('usbrdma')"
        ranks = []
        for rank in range(2):
            key = self.folder / f"key{rank}"
            self.finish(self.start(TOOL, "keygen", key))
            place = {"RANK": rank, "WORLD_SIZE": 2, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": STORE_PORT}
            ranks.append(self.start(sys.executable, "-c", job, USBRDMA_KEY_FILE=key, **place))
        for output in self.finish(*ranks, statuses=[1, 1]):
            self.assertRegex(output, "DistNetworkError.*key")
