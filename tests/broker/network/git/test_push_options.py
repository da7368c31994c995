"""A push option that merges is refused in every spelling that GitLab accepts."""

from stockade.broker.network.git import pushes
from stockade.broker.network.git.push_parser import Push


def test_spaces_and_leading_dots_do_not_hide_an_option_that_merges():
    for option in (
        "mr.auto_merge",
        "mr. auto_merge",
        "merge_request .auto_merge",
        "..mr.auto_merge",
    ):
        assert "merges" in pushes._objection(Push(options=(option,))), option
    assert pushes._objection(Push(options=("mr.title=mr.auto_merge", "ci.skip"))) is None
