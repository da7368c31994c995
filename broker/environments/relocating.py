"""Turns a Confinement in the host's paths into the one that a backend is given. It is pure."""

import re

from msgspec.structs import replace

from stockade.policy import paths
from stockade.policy.confinement import Confinement
from stockade.policy.rules.globs import Pattern

_LISTS = ("readable", "writable", "read_only", "hidden", "pinned", "reserved", "sockets")


def relocated(confinement: Confinement) -> Confinement:
    """Return the Confinement in commands' own paths, with `sources` saying where those really are.

    An image becomes the root `/`, and takes the place of the `image` field.
    """
    private = confinement.private
    if private is None or (relocation := private.relocation) is None:
        return confinement
    seen, real = relocation.for_commands, relocation.for_backend
    lists = {name: tuple(map(seen, getattr(confinement, name))) for name in _LISTS}
    sources = {}
    if real(relocation.anchor) != relocation.workdir:
        sources[relocation.workdir] = real(relocation.anchor)
    globs = tuple((seen(base), glob, most) for base, glob, most in confinement.globs)
    renamed = {
        Pattern(*old[:2]).expression: Pattern(*new[:2]).expression
        for old, new in zip(confinement.globs, globs, strict=True)
    }
    spared = re.escape(relocation.anchor), re.escape(relocation.workdir)
    links = tuple(link for link in confinement.links if not paths.within(link[0], relocation.files))
    moved = replace(
        confinement,
        **lists,
        globs=globs,
        reserved_patterns=tuple(renamed.get(each, each) for each in confinement.reserved_patterns),
        hidden_patterns=tuple(each.replace(*spared) for each in confinement.hidden_patterns),
        links=links,
        private=replace(
            private, tmp=real(private.tmp), var_tmp=private.var_tmp and real(private.var_tmp)
        ),
        sources=tuple(sources.items()),
    )
    if not relocation.has_image:
        return moved
    roots = {*moved.readable, *moved.writable}
    # The image holds the whole of a temporary workspace, of which a child may have only a part.
    is_part = relocation.workdir in sources and relocation.workdir not in roots
    # A folder on the way to a root must stay, or the rules for that root's paths would miss it.
    steps = {
        step
        for root in (*roots.difference(moved.system), *private.shadows)
        for step in paths.lineage(root)
        if not paths.nearest(step, {*roots, "/dev"}) and step not in ("/", *private.shadows)
    }
    return replace(
        moved,
        readable=("/", *moved.readable) if not private.writes_image else moved.readable,
        writable=("/", *moved.writable) if private.writes_image else moved.writable,
        hidden=(*moved.hidden, relocation.workdir) if is_part else moved.hidden,
        pinned=tuple(sorted(steps.union(moved.pinned))),
        sources=(("/", relocation.mount), *moved.sources),
        image=None,
    )
