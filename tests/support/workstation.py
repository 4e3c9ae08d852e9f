"""A shared daemon under a service account, and users with uids of their own."""

import copy
import os
import shutil
import subprocess
from pathlib import Path

import pytest

import sol
from harness import ROOT, Site, wait_for

SERVICE, ANN, BEN = 61000, 61001, 61002

needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can be several users")


def install(folder):
    """A copy of this build's programs and plugins that every user can run, and only root can change."""
    for part in ("bin", "lib"):
        shutil.copytree(Path(sol.__file__).parent / part, folder / part)
    shutil.copytree(ROOT / "build/dev/test-plugins", folder / "test-plugins")
    subprocess.run(["chmod", "-R", "a+rX,go-w", folder], check=True)


def as_user(uid):
    """Runs a command as that user. It may read this clone and its Python, wherever they are, and write to neither."""
    reading = ["--inh-caps=+dac_read_search", "--ambient-caps=+dac_read_search"]
    return ["setpriv", f"--reuid={uid}", f"--regid={uid}", "--clear-groups", *reading]


class Workstation:
    def __init__(self, folder, installation):
        self.folder, self.installation = folder, installation
        self.socket, self.admin_socket, self.store = folder / "run/sock", folder / "admin/sock", folder / "store"
        self.store.mkdir(0o700)
        os.chown(self.store, SERVICE, SERVICE)
        self.flags = ["--socket", self.socket, "--admin-socket", self.admin_socket]
        self.daemon = None
        self.root = Site(folder / "unused")
        self.root.env["SOL_SOCKET"] = str(self.socket)

    def user(self, uid):
        site = copy.copy(self.root)
        site.env, site.prefix = dict(site.env), site.prefix + as_user(uid)
        return site

    def command(self, config=""):
        (self.folder / "sold.toml").write_text(f'plugin_path = "{self.installation}/test-plugins"\n{config}')
        flags = ["--shared", "--config", self.folder / "sold.toml", "--store", self.store, *self.flags]
        return [*self.root.prefix, self.installation / "bin/sold", *flags]

    def start(self, config="", **options):
        with (self.folder / "errors").open("w") as errors:
            self.daemon = subprocess.Popen(self.command(config), stderr=errors, **options)
        wait_for(lambda: "listens on" in self.errors() or self.daemon.poll() is not None)
        assert self.daemon.poll() is None, self.errors()
        return self

    def errors(self):
        return (self.folder / "errors").read_text()

    def kill(self):
        if self.daemon is not None:
            self.daemon.kill()
            self.daemon.wait()

    def status(self, name):
        return self.root.report("status")[name]
