"""Checks that no command can change the files that configure the host's `ssh`.

They can name programs, which `ssh` would run outside the sandbox. They are often links into a
repository of dotfiles, and that may be the workspace.
"""

import glob
import os
import pwd
import re

from stockade.broker.network.host_programs import HostPrograms, lineage
from stockade.policy import paths
from stockade.policy.model import Policy
from stockade.policy.scan import filesystem

_SYSTEM_FOLDER = "/etc/ssh"
_MAX_FILES, _MAX_BYTES = 1000, 1 << 22
_NAMING_PROGRAMS = {
    *("proxycommand", "knownhostscommand", "match"),
    *("pkcs11provider", "securitykeyprovider"),
}


def account_home() -> str:
    """Return the home in which `ssh` looks, which is the password database's and not HOME."""
    try:
        return pwd.getpwuid(os.getuid()).pw_dir
    except KeyError:  # `ssh` then refuses to run, and says why
        return "/nonexistent"


def writable_part(policy: Policy, programs: HostPrograms) -> str | None:
    """Return a file of the configuration, or a program in it, that a command could change."""
    home = account_home()
    own = f"{filesystem.canonical(home)}/.ssh"
    protected = own if _is_protected(own, policy) else None
    files = [(f"{own}/config", own), (f"{_SYSTEM_FOLDER}/ssh_config", _SYSTEM_FOLDER)]
    for file, base in files:
        real = filesystem.canonical(file)
        for path in (real, file):  # a link's target first, since that is what the user must move
            if programs.is_writable(path, protected=protected) or len(files) > _MAX_FILES:
                return path
        text = os.fsdecode(filesystem.read_regular(real, _MAX_BYTES) or b"")
        for keyword, value in re.findall(r"(?m)^[ \t]*(\w+)[ \t=]+(.*)", text):
            if keyword.lower() in _NAMING_PROGRAMS and (part := programs.writable_part(value)):
                return part
            if keyword.lower() == "include":
                for quoted, bare in re.findall(r'"([^"]*)"|(\S+)', value):
                    name = re.sub(r"\A(~|%d)(?=/)", lambda _: home, quoted or bare)
                    pattern = os.path.join(base, os.path.expandvars(name))
                    # The pattern stands for the files that a command could add.
                    found = ((each, base) for each in (pattern, *glob.glob(pattern)))
                    files += [each for each in found if each not in files]
    return None


def _is_protected(folder: str, policy: Policy) -> bool:
    """Return whether the default protection of ~/.ssh holds, so that a writable home is no risk."""
    is_default = folder == filesystem.canonical(os.path.expanduser("~")) + "/.ssh"
    return is_default and all(
        each.has_defaults
        and not any(paths.within(p, folder) for p in (each.workspace, *each.write))
        and not any(paths.within(p, folder) for p in each.lifted_to_write)
        for each in lineage(policy)
    )
