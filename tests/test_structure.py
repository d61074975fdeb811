"""The shape of the package: what may import what, and where pika and the brokers may show."""

import ast
import collections
import graphlib
import re
from importlib.util import resolve_name
from pathlib import Path

import pytest

import pyamqprpc

ROOT = Path(pyamqprpc.__file__).parent
SOURCES = {
    ".".join(path.relative_to(ROOT.parent).with_suffix("").parts).removesuffix(".__init__"): path
    for path in ROOT.rglob("*.py")
    if "testing" not in path.relative_to(ROOT).parts
}
# The modules of rules, which have no I/O, threads or clock.
RULES = [
    f"pyamqprpc.{package}.{module}"
    for package, modules in {
        "_base": "recent repeats",
        "_amqp": "limits refusals qpid.clock",
        "_rpc": "contract control failures flow slow_link wire calling.calls",
        "_rpc.serving": "dispatch method overload policy",
        "_push": "depth events labels",
        "_push.watching": "backlog cache contradictions gaps rules schedule store work",
        "sql": "_conditions _fields _joins _keys _revisions _source _taps _values _vigil",
        "sql._mysql": "cascades",
    }.items()
    for module in modules.split()
]
# From the bottom up. All else stands on top of these.
LAYERS = ["_version", "_errors", "_base", "_config", "_amqp", "_rpc", "_push", "_bus"]
IMPURE = {"pika", "socket", "ssl", "select", "threading", "time", "prometheus_client"}


def imported_by(name):
    """The modules that a module imports anywhere in its text, under TYPE_CHECKING too."""
    path = SOURCES[name]
    package = name if path.name == "__init__.py" else name.rpartition(".")[0]
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = resolve_name("." * node.level + (node.module or ""), package)
            for alias in node.names:
                yield f"{base}.{alias.name}" if f"{base}.{alias.name}" in SOURCES else base


IMPORTS = {name: set(imported_by(name)) for name in SOURCES}


def reached_from(name):
    return IMPORTS.get(name, set()).union(*map(reached_from, IMPORTS.get(name, ())))


def modules_matching(pattern):
    return {name for name, path in SOURCES.items() if re.search(pattern, path.read_text())}


def test_the_package_has_no_import_circle():
    assert set(graphlib.TopologicalSorter(IMPORTS).static_order()) >= set(SOURCES)


def height(name):
    layer = name.removeprefix("pyamqprpc").removeprefix(".").partition(".")[0]
    return LAYERS.index(layer) if layer in LAYERS else len(LAYERS)


def test_no_import_runs_upward():
    upward = [
        (name, imported)
        for name in SOURCES
        for imported in IMPORTS[name] & SOURCES.keys()
        if height(imported) > height(name)
    ]
    assert upward == []


def test_no_two_classes_have_one_name():
    names = collections.Counter(
        node.name.lstrip("_")
        for path in ROOT.rglob("*.py")
        for node in ast.parse(path.read_text()).body
        if isinstance(node, ast.ClassDef)
    )
    assert [name for name, count in names.items() if count > 1] == []


def test_forks_have_one_home():
    assert modules_matching(r"register_at_fork") == {"pyamqprpc._base.forks"}


def test_the_interpreter_is_left_alone():
    tricks = r"_getframe|f_back|currentframe|co_code|closure(__|vars)|_is_owned|\.(_exit|exit) ="
    assert modules_matching(tricks) == set()


@pytest.mark.parametrize("name", RULES)
def test_a_module_of_rules_imports_no_io_even_indirectly(name):
    assert name in SOURCES
    assert not {module.partition(".")[0] for module in reached_from(name)} & IMPURE


def test_only_the_amqp_package_imports_pika():
    users = [name for name in SOURCES if any(m.split(".")[0] == "pika" for m in IMPORTS[name])]
    assert {name.split(".")[1] for name in users} == {"_amqp"}


def test_only_the_adapter_uses_private_parts_of_pika():
    private = r"\._impl\b|_impl_class|\._terminate_stream|\._transport\b|\._adapter_"
    assert modules_matching(private) == {"pyamqprpc._amqp.pika_adapter"}


def test_every_module_logs_through_the_librarys_own_loggers():
    assert modules_matching(r"getLogger\(__name__") == set()


def test_only_the_dialects_name_a_brokers_arguments():
    dialects = {"pyamqprpc._amqp.rabbitmq", "pyamqprpc._amqp.qpid"}
    assert modules_matching(r'"x-(?!pyamqprpc)|"CC"') == dialects


def test_only_the_choice_of_dialect_uses_that_of_qpid():
    def is_qpid(name):
        return name.startswith("pyamqprpc._amqp.qpid")

    users = {name for name in SOURCES if any(map(is_qpid, IMPORTS[name])) and not is_qpid(name)}
    assert users == {"pyamqprpc._amqp.dialects"}


def test_nothing_outside_the_dialects_asks_which_broker_it_is():
    """The broker's name may be handed to a dialect, or be shown. No other code may look into it."""
    dialects = ("pyamqprpc._amqp.dialects", "pyamqprpc._amqp.rabbitmq", "pyamqprpc._amqp.qpid")
    uses = set()
    for name in [name for name in SOURCES if not name.startswith(dialects)]:
        for parent in ast.walk(ast.parse(SOURCES[name].read_text())):
            for node in ast.iter_child_nodes(parent):
                word = getattr(node, "attr", getattr(node, "id", ""))
                if re.search("^product$|(?i:qpid)", word) and isinstance(node.ctx, ast.Load):
                    uses.add(ast.unparse(getattr(parent, "func", parent)))
    assert uses == {
        "dialects.connection_class",
        "dialects.is_supported",
        "rabbitmq.routes_more_keys_quickly",
        "rabbitmq.has_unsafe_auto_delete",
        "rabbitmq.needs_persistent_requests",
        "Finding",
        "connection.transport.product if connection else 'unknown'",
    }
