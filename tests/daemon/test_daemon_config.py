import re
import subprocess

import pytest

from harness import ROOT


@pytest.fixture
def check(tmp_path):
    """Returns the settings that a file comes to, or the complaint about it."""

    def run(content, mode=0o600):
        (tmp_path / "sold.toml").write_bytes(content if isinstance(content, bytes) else content.encode())
        (tmp_path / "sold.toml").chmod(mode)
        command = ["sold", "--shared", "--config", tmp_path / "sold.toml", "--check-config"]
        done = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
        if done.returncode == 0:
            return dict(re.findall(r"^(\S+) *(.*)$", done.stdout, re.M))
        assert (done.returncode, done.stdout) == (1, "")
        return done.stderr.removeprefix(f"sold: {tmp_path}/sold.toml, ")

    return run


@pytest.mark.parametrize(
    "size", ['"10G"', '"10 GiB"', "'10g'", '" 10 gib "', '"10240M"', "10_737_418_240", '"10\xa0Gi"']
)
@pytest.mark.parametrize("saved", ["{}\n", "\ufeff{}\r\n", "# café\r\n\r\n\t{}  # no newline"])
def test_sizes_as_people_type_and_save_them(check, size, saved):
    settings = check(saved.format(f'log.max_size = {size}\r\nstore.max_size = "1.5 GB"'))
    assert (settings["log.max_size"], settings["store.max_size"]) == ("10 GiB", "1.4 GiB")


def test_times_shares_and_paths(check, tmp_path):
    settings = check("""workers = "3"\ndrain_time = 0.5\nplugin_path = ["a", "/b/"]
        [store]\nuser_share = "10 %"\npath = "../my store"\n[limits]\ntask_time = "2h"\ncompile_time = "90 Minutes" """)
    keys = ("workers", "drain_time", "store.user_share", "limits.task_time", "limits.compile_time")
    assert [settings[key] for key in keys] == ["3", "0.5 s", "1 GiB", "2 h", "1.5 h"]
    assert (settings["plugin_path"], settings["store.path"]) == (f"{tmp_path}/a:/b/", f"{tmp_path.parent}/my store")


def test_the_packaged_file_shows_the_defaults(check):
    packaged = (ROOT / "packaging/deb/sold.toml").read_text()
    assert check(re.sub(r"^# (\w+ = )", r"\1", packaged, flags=re.M)) == check(packaged) == check("")


@pytest.mark.parametrize(
    ("content", "complaint"),
    [
        (
            '[store]\r\nmax_sise = "1G"',
            "line 2: store.max_sise: there is no such setting; the nearest is max_size in [store]",
        ),
        (
            '\ufeff[stor]\n\nmax_size = "1G"',
            "line 3: stor.max_size: there is no such setting; the nearest is max_size in [store]",
        ),
        (
            "[log]\nworkers = 2",
            "line 2: log.workers: there is no such setting; the nearest is workers, above the first table",
        ),
        ('max-size = "1G"', "the nearest is max_size in [store]"),
        ('plugin_path = "/a:/b"', "it takes a list"),
        ('store = "/srv"', "line 1: store: there is no such setting; the nearest is path in [store]"),
        ("[store]\nmax_size = 10G", "line 2, column 14: max_size: that is not TOML, in which a size"),
        ("[store]\nmax_size = “10G”", "needs straight quotes"),
        ("workers = 1\nworkers = 2", "workers: it stands in the file twice"),
        ("[log]\n[log]", "line 2, column 1: it stands in the file twice"),
        ("[log]\nsize = 1", "the nearest is max_size in [log]"),
        ("[limits]\ntime = 1", "the nearest is task_time in [limits]"),
        ("[remote]\nworkers = 1", "the nearest is workers, above the first table"),
        ('\n[store]\nmax_size = "1,5G"', 'line 3: store.max_size: "1,5G" is not a size'),
        ("[store]\nmax_size = 10", "10 bytes is too little: it must be at least 16 KiB"),
        ('[store]\nmax_size = "-1G"', "is not a size"),
        ('[store]\nmax_size = "99999999T"', "too large"),
        ("[store]\nuser_share = 25", 'or up to "100%", and not "25"'),
        ('[store]\npath = "~/cache"', "~ is not expanded"),
        ('[limits]\ntask_time = "1G"', "is not a duration"),
        ('[limits]\nmessage_size = "1G"', "it must be at most 256 MiB"),
        ("workers = true", "line 1: workers: it takes a number"),
        ("workers = 1.5", "not a positive whole number"),
        ('"\\u001b[2J" = 1', r"line 1: \x1b[2J: there is no such"),
        ("workers = 2".encode("utf-16"), "line 1: it is UTF-16"),
        ("\n# café".encode("latin-1") + b"\n", "line 2, column 5: it has another encoding"),
    ],
)
def test_a_mistake_gets_its_line_and_its_cause(check, content, complaint):
    assert complaint in check(content)


def test_a_private_daemons_store_is_not_the_files_to_choose(site):
    site.configure('store.path = "/srv"')
    assert "set SOL_CWD" in site.ask()["error"]


def test_a_file_that_is_missing_is_named(tmp_path):
    done = subprocess.run(["sold", "--config", tmp_path / "absent"], capture_output=True, text=True, check=False)
    assert (done.returncode, done.stderr) == (1, f"sold: cannot read {tmp_path}/absent: No such file or directory\n")


@pytest.mark.parametrize(
    ("url", "shown"),
    [
        ("redis://cache", "redis://cache:6379/0"),
        (" REDISS://ann:s3cret@Cache.example:7000/2/ ", "rediss://cache.example:7000/2"),
        ("valkey://:s3/c@r#e?t@[fd00::1]:7000", "redis://[fd00::1]:7000/0"),
        ("redis://s3cret@10.0.0.1/", "redis://10.0.0.1:6379/0"),
        ("unix:///run/a@b/my%20redis.sock", "unix:///run/a@b/my redis.sock"),
        ("unix://:s3cret@/run/redis.sock?db=4", "unix:///run/redis.sock?db=4"),
        ("redis://cache/?db=2", "redis://cache:6379/2"),
        ("", ""),
    ],
)
def test_urls_are_shown_without_their_passwords(check, url, shown):
    assert check(f'[remote]\nurl = "{url}"')["remote.url"] == shown


def test_a_shared_daemon_refuses_secrets_that_every_user_can_read(check, tmp_path):
    complaint = check('[remote]\nurl = "redis://:s3cret@cache"', mode=0o644)
    assert "every user can read the password" in complaint and "remote.password_file" in complaint
    assert "s3cret" not in complaint
    (tmp_path / "client.pem").touch(0o644)
    assert "chmod o-r" in check('[remote]\nurl = "rediss://cache"\ncertificate = "client.pem"')
    (tmp_path / "client.key").touch(0o640)
    apart = '[remote]\nurl = "rediss://cache"\ncertificate = "client.pem"\ncertificate_key = "client.key"'
    assert check(apart, mode=0o644)["remote.url"] == "rediss://cache:6379/0"


@pytest.mark.parametrize(
    ("line", "complaint"),
    [
        ('url = "cache:6379"', "starts with redis://, rediss:// or unix://"),
        ('url = "https://:s3cret@cache"', "starts with redis://"),
        ('url = "redis://ann:s3cret"', "port must be a number"),
        ('url = "redis://:s3cret%@cache"', "a % in a URL is written %25"),
        ('url = "redis://a,b"', "needs one host"),
        ('url = "redis://cache/zero"', "database must be a number"),
        ('url = "redis://cache?ssl=1"', "the only option"),
        ('url = "redis://cache/0?password=my@s3cret"', "a password stands before the host"),
        ('url = "redis://cache,Password=P@s3cret"', "a password stands before the host"),
        ('url = "redis://:${s3cret}@cache"', "variables are not expanded"),
        ('url = "redis://cache/1?db=2"', "its database twice"),
        ('password_file = "s3cret"', "the name of a file that holds the password"),
        ("auth = s3cret", "that is not TOML"),
        ("[log]\nPASSWORD: s3cret", "that is not TOML"),
        ('certificate_key = "SOL-SECRET-KEY:s3cret"', "and not the key itself"),
        ('host = "cache"', " in [remote]"),
        ('url = "unix://run/redis.sock"', "starts at the root"),
        ("url = redis://:s3cret@cache", "line 2, column 7: url: that is not TOML"),
        ("[log]\ns3cret", "that is not TOML"),
        ("[log]\ns3cret = 1\ns3cret = 2", "it stands in the file twice"),
        ('url = "redis://:s3cret\\q@cache"', "that is not TOML"),
        ("password = s3cret", "that is not TOML"),
        ('password = "s3cret"', "the nearest is password_file in [remote]"),
        ('signing_key = "SOL-SECRET-KEY:s3cret"', "and not the key itself"),
        ('signing_key = "absent"', "No such file"),
        ('signing_key = "sold.toml"', "sold.toml"),
        ('trusted_keys = ["SOL-SECRET-KEY:s3cret"]', "that is a secret key"),
        ('trusted_keys = ["s3cret"]', 'a public key is "ed25519:" and 64 hex digits'),
        ('read_only = "no"', "true or false"),
        ('url = "redis://cache"\nca_file = "ca.crt"', "needs rediss://"),
    ],
)
def test_a_mistake_in_the_remote_tiers_settings_shows_no_secret(check, line, complaint):
    message = check(f"[remote]\n{line}")
    assert complaint in message and "s3cret" not in message
