"""The arguments and variables with which `sandbox-exec` is started."""

import os
from collections.abc import Mapping, Sequence

from stockade.backends.seatbelt.profile import Profile
from stockade.policy.confinement import Confinement


def variables(confinement: Confinement) -> dict[str, str]:
    values = dict(confinement.environment)
    if java := values.get("JAVA_TOOL_OPTIONS"):
        # Seatbelt's localhost is not ::ffff:127.0.0.1, by which Java would call the proxy.
        values["JAVA_TOOL_OPTIONS"] = f"-Djava.net.preferIPv4Stack=true {java}"
    if not confinement.private:
        return values
    tmp = confinement.private.tmp
    # Zsh, and the stubs for git and cc, do not go by TMPDIR.
    return {"TMPDIR": tmp, "TMPPREFIX": f"{tmp}/zsh", "xcrun_db": f"{tmp}/xcrun_db"} | values


def arguments(
    profile: Profile, parameters: Mapping[str, str], argv: Sequence[str], env: Mapping[str, str]
) -> tuple[list[bytes], dict[bytes, bytes]]:
    """What follows the name of `sandbox-exec`, and its environment.

    It runs outside the sandbox at first, where a variable such as DYLD_INSERT_LIBRARIES or
    MallocLogFile would act unconfined. So each travels under a meaningless name, and `env` unpacks
    it inside. As arguments, they would show in every user's `ps`.
    """
    packed = {f"V{index}": f"{name}={value}" for index, (name, value) in enumerate(env.items())}
    unpack = " ".join(["--", *(f"${{{name}}}" for name in packed)])
    if "=" in argv[0] or argv[0] == "-":  # `env` would not take it for a program
        argv = ["/usr/bin/nice", "-n", "0", "--", *argv]
    defined = (f"-D{name}={value}" for name, value in {**profile.parameters, **parameters}.items())
    words = ["-p", profile.text, *defined, "--", "/usr/bin/env", "-i", "-S", unpack, *argv]
    return [*map(os.fsencode, words)], {os.fsencode(k): os.fsencode(v) for k, v in packed.items()}
