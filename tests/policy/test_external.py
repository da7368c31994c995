"""A host's own tools go through the same decision."""

import pytest

import stockade
from support.policies import decision, load

RULES = [
    {"name": "export", "resource": "reports/*", "effect": "allow"},
    {"name": "export", "resource": "reports/pay*", "effect": "ask"},
    {"name": "export", "resource": "*.key", "effect": "deny"},
]


@pytest.mark.parametrize(
    ("name", "resource", "effect", "reason"),
    [
        ("export", "reports/2/a", "allow", "external_rule"),
        ("export", "reports/payroll", "ask", "external_rule"),
        ("export", "reports/a\n.key", "deny", "external_rule"),
        ("export", "Reports/a", "ask", "unknown_effect"),
        ("send", "reports/a", "ask", "unknown_effect"),
    ],
)
def test_the_strictest_matching_rule_decides(scratch, name, resource, effect, reason):
    found = decision(load(scratch, "full-access", external=RULES), "external", resource, name)
    assert (found.effect, found.reason) == (effect, reason)


async def test_the_reviewer_hears_only_of_what_no_rule_settles(open_session):
    asked = []

    async def reviewer(request):
        asked.append(request.resource)
        return True

    async with open_session(external=RULES, reviewer=reviewer) as session:
        for resource, status in [("reports/a", "ok"), ("a.key", "denied"), ("other", "ok")]:
            assert (await session.perform(stockade.External("export", resource))).status == status
    assert asked == ["other"]
