"""New Debian machines, as folders. They need root, and this machine's package sources."""

import subprocess
from pathlib import Path


def apt_install(package):
    subprocess.run(["apt-get", "install", "-qq", "--no-install-recommends", package], check=True)


def new_debian(root, packages):
    apt_install("mmdebstrap")
    sources = [*Path("/etc/apt").glob("sources.list"), *Path("/etc/apt/sources.list.d").glob("debian.*")]
    settings = [f"--aptopt={file}" for file in sorted(Path("/etc/apt/apt.conf.d").glob("99*"))]
    command = ["mmdebstrap", "--quiet", "--variant=minbase", f"--include={','.join(packages)}", *settings]
    subprocess.run([*command, "bookworm", root, *sources], check=True, stdin=subprocess.DEVNULL)
    return root
