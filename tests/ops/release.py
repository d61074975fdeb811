"""Before a release: the package is installed with each extra that users are offered.

``make test-release`` runs this. The bare installs are in ``test_packaging``.
"""

import pytest

from .test_packaging import git_url, install_and_run_example, run, wheel

#: A program that needs the extra.
USES = {
    "django": "from pyamqprpc import django, sql",
    "docker": "from testcontainers.community.rabbitmq import RabbitMqContainer",
    "oslo": (
        "import oslo_messaging, oslo_config.cfg as cfg\n"
        "transport = oslo_messaging.get_rpc_transport(cfg.CONF, 'pyamqprpc://localhost/')\n"
        "assert type(transport._driver).__module__.startswith('pyamqprpc.')"
    ),
    "otel": "from pyamqprpc import otel",
    "sql": "from pyamqprpc import sql",
}


@pytest.mark.parametrize("package", [wheel, git_url])
@pytest.mark.parametrize("extra", USES)
def test_a_copy_with_an_extra_runs_the_readmes_example_and_has_what_the_extra_is_for(
    extra, package, tmp_path, amqp_url
):
    home = install_and_run_example(package, f"[{extra}]", tmp_path, amqp_url)
    assert run(home / "bin/python", "-c", f"{USES[extra]}\nprint('ok')", cwd=home) == "ok\n"
