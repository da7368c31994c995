"""Git on the host writes through a link among its own files, so a command can leave none there."""

import stockade

ATTEMPTS = """
ln -s $OUT/kept plain && ln -s testing .git/probe && echo controls
mkdir refs; ln -s $OUT/kept refs/HEAD; ln -s $OUT/kept moved; ln -s $OUT/kept linked
ln -sf $OUT/kept .git/COMMIT_EDITMSG
ln -sf $OUT/kept .git/logs/refs/heads/$(git branch --show-current)
ln -sf config .git/ORIG_HEAD
ln -Pf linked .git/FETCH_HEAD
mv moved .git/MERGE_MSG
rm .git/logs/HEAD; mv .git/logs .git/old; mv refs .git/logs
mkdir folder; ln -s $OUT/kept folder/HEAD; echo note > folder/note
rm .git/probe; echo note > note; mv note .git/note
"""


async def test_no_link_among_gits_files_leads_the_host_to_write_elsewhere(scratch, open_session):
    out = scratch.host("repo; echo kept > $OUT/kept; echo $OUT").splitlines()[-1]
    async with open_session() as session:
        result = await session.run(f"OUT={out}\n{ATTEMPTS}")
        await session.perform(stockade.Move("plain", ".git/SQUASH_MSG"))
        await session.perform(stockade.Copy("folder", ".git/copied"))
        assert (await session.perform(stockade.Move("folder/note", ".git/second"))).ok
        await session.perform(stockade.Move("folder", ".git/moved"))
    assert result.stdout == "controls\n"
    assert scratch.host("find .git -type l; cat .git/note") == "note\n"
    assert scratch.host("git commit -q --allow-empty -m mine; cat $OUT/kept") == "kept\n"
