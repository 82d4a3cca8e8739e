"""llama.cpp, Ollama and a LiteLLM proxy on loopback, serving one GGUF file. `scripts/install-live` installs them.

Each runs in an empty environment with a temporary home, so it finds no key, and whatever would call out is turned off.
"""

import json
import os
import shutil
import sys
from pathlib import Path

from tests.support.servers import ROOT, Server

NAME = "small"
CONTEXT_TOKENS = 2048
TEMPLATES = Path(__file__).with_name("templates")


class LiveServer(Server):
    health_path = "/health"

    def __init__(self, weights):
        super().__init__()
        self.weights = weights
        self.url = f"http://127.0.0.1:{self.port}/v1"

    def program(self, package, name, **variables):
        path = ROOT / ".tools" / package / "bin" / name
        if not path.exists():
            raise RuntimeError(f"{name} is not installed. Run scripts/install-live")
        variables = {"HOME": self.folder, "PATH": os.defpath, "DO_NOT_TRACK": 1, **variables}
        return ["env", "-i", *(f"{key}={value}" for key, value in variables.items()), path]

    def health_check(self):
        url = f"http://127.0.0.1:{self.port}{self.health_path}"
        return [
            sys.executable,
            "-Sc",
            f"import urllib.request as r; r.build_opener(r.ProxyHandler({{}})).open({url!r})",
        ]


class LlamaCpp(LiveServer):
    def command(self):
        options = f"--alias {NAME} --host 127.0.0.1 --port {self.port} -c {3 * CONTEXT_TOKENS} -np 3 -t 1 --offline"
        files = ["--model", self.weights, "--jinja", "--chat-template-file", TEMPLATES / "tools.jinja"]
        return [*self.program("llama.cpp", "llama-server"), *options.split(), *files]


class Ollama(LiveServer):
    health_path = "/api/version"

    def set_up(self):
        shutil.copy(TEMPLATES / "Modelfile", self.folder)
        shutil.copy(self.weights, self.folder / "model.gguf")
        self.ollama = self.program(
            "ollama",
            "ollama",
            OLLAMA_HOST=f"127.0.0.1:{self.port}",
            OLLAMA_NO_CLOUD=1,
            OLLAMA_CONTEXT_LENGTH=CONTEXT_TOKENS,
        )

    def command(self):
        return [*self.ollama, "serve"]

    def start(self):
        super().start()
        if (made := self.run(*self.ollama, "create", NAME)).returncode:
            self.stop()
            raise RuntimeError(f"ollama create failed:\n{made.stderr}")


class LiteLLM(LiveServer):
    """A proxy in front of a llama.cpp server of its own."""

    health_path = "/health/liveliness"
    key = "sk-loopback-0123456789"

    def __enter__(self):
        self.upstream = LlamaCpp(self.weights).__enter__()
        try:
            return super().__enter__()
        except BaseException:
            self.upstream.__exit__()
            raise

    def __exit__(self, *_):
        try:
            super().__exit__()
        finally:
            self.upstream.__exit__()

    def set_up(self):
        route = {"model": f"openai/{NAME}", "api_base": self.upstream.url, "api_key": "unused"}
        config = {
            "model_list": [{"model_name": NAME, "litellm_params": route}],
            "litellm_settings": {"telemetry": False, "disable_hf_tokenizer_download": True},
            "general_settings": {"master_key": self.key},
        }
        (self.folder / "config.yaml").write_text(json.dumps(config))

    def command(self):
        lists = ("MODEL_COST_MAP", "ANTHROPIC_BETA_HEADERS", "AUTOROUTER_PRESETS", "BLOG_POSTS", "POLICY_TEMPLATES")
        variables = {f"LITELLM_LOCAL_{each}": True for each in lists}
        program = self.program("litellm", "litellm", LITELLM_MODE="PRODUCTION", HF_HUB_OFFLINE=1, **variables)
        return [*program, "--config", "config.yaml", "--host", "127.0.0.1", "--port", str(self.port)]


SERVERS = {"llama.cpp": LlamaCpp, "ollama": Ollama, "litellm": LiteLLM}
