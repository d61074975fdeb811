"""The how-to guides' web applications and probes, under the real web servers."""

import json
import os
import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from urllib.error import HTTPError, URLError
from urllib.parse import urlencode
from urllib.request import Request

import pytest
import yaml

from pyamqprpc import Resource, rpc
from tests.kit import metric, wait_until
from tests.kit.postgres import Postgres
from tests.manual import EXAMPLES, example

from .scrape import Scrape, fetch

FLASK = EXAMPLES / "flask_site"
DJANGO = EXAMPLES / "django_site"
KUBERNETES = EXAMPLES / "kubernetes"
RUN_UWSGI = "import sys, pyuwsgi; pyuwsgi.run(sys.argv[1:])"


class Ports:
    @rpc(raises=[LookupError])
    def get(self, port_id):
        if port_id == "nowhere":
            raise LookupError(f"there is no port {port_id}")
        return {"id": port_id}


def http(port, path, body=None, form=None):
    request = Request(f"http://127.0.0.1:{port}{path}", form and urlencode(form).encode())
    if body:
        request.data = json.dumps(body).encode()
        request.method = "PUT"
        request.add_header("Content-Type", "application/json")
    try:
        response = fetch(request, timeout=30)
    except HTTPError as error:
        response = error
    with response:
        return response.status, json.load(response)


@pytest.fixture
def gunicorn(spawn, tmp_path, port):
    def gunicorn(app, folder, env):
        # gunicorn makes its control socket in one of these folders.
        home = dict.fromkeys(["HOME", "XDG_RUNTIME_DIR"], str(tmp_path))
        return spawn(["-m", "gunicorn", "-b", f"127.0.0.1:{port}", app], env=env | home, cwd=folder)

    return gunicorn


@pytest.fixture
def start_gunicorn(spawn, gunicorn):
    def start(database, **env):
        assert spawn(FLASK / "web.py", env={"DATABASE_URL": database}).wait() == 0
        return gunicorn("web:app", FLASK, env | {"DATABASE_URL": database})

    return start


def booted_workers(gunicorn):
    lines = gunicorn.stderr.splitlines()
    return [int(line.split()[-1]) for line in lines if "Booting worker" in line]


def database_sockets(pid, port):
    """The process's connections to this port."""
    rows = [line.split() for line in Path("/proc/net/tcp").read_text().splitlines()]
    sockets = {f"socket:[{row[9]}]" for row in rows if row[2].endswith(f":{port:04X}")}
    try:
        return sockets & {os.readlink(path) for path in Path(f"/proc/{pid}/fd").iterdir()}
    except FileNotFoundError:
        # The process has ended, or has just closed a file.
        return None


def test_preloaded_gunicorn_shares_no_database_connection_and_its_workers_relay(
    start_gunicorn, amqp_connect, port
):
    def put(number):
        return http(port, f"/hosts/h{number}", {"rack": f"r{number % 2}"})

    def put_all():
        with ThreadPoolExecutor(8) as pool:
            answers = list(pool.map(put, range(60)))
        assert answers == [(200, {"name": f"h{n}", "rack": f"r{n % 2}"}) for n in range(60)]

    with Postgres() as postgres:
        gunicorn = start_gunicorn(postgres.url())
        watch = amqp_connect().watch("hosts")
        watch.subscribe(rack="r0")
        assert watch.wait_synced()
        put_all()
        wait_until(lambda: len(watch.snapshot()) == 30)

        # Workers that are forked after fetches were answered, the first while the database is down.
        first = booted_workers(gunicorn)
        postgres.stop()
        gunicorn.signal(signal.SIGHUP)
        wait_until(lambda: "the database is out of reach" in gunicorn.stderr)
        wait_until(lambda: all(f"exiting (pid: {pid})" in gunicorn.stderr for pid in first))
        postgres.start()
        before = watch.snapshot()
        put_all()
        wait_until(lambda: all(watch.get(id).revision > before[id].revision for id in before))
        wait_until(lambda: database_sockets(gunicorn.pid, postgres.port) == set())
        wait_until(
            lambda: all(database_sockets(p, postgres.port) for p in booted_workers(gunicorn)[-2:])
        )
        gunicorn.terminate()
        assert gunicorn.wait(60) == 0


def test_flask_under_preloaded_gunicorn_answers_and_sums_its_workers_metrics(
    start_gunicorn, amqp_connect, admin, amqp_link, tmp_path, port
):
    shared = tmp_path / "metrics"
    shared.mkdir()
    env = {"PYAMQPRPC_URL": amqp_link.url, "PROMETHEUS_MULTIPROC_DIR": str(shared)}
    gunicorn = start_gunicorn(f"sqlite:///{tmp_path}/hosts.db", **env)

    def workers():
        return booted_workers(gunicorn)

    def reply_queues():
        return [queue for queue in admin.queues() if queue["name"].startswith("reply_")]

    def calls(outcome):
        return metric(Scrape(port), "client_call_duration_seconds_count", outcome=outcome)

    wait_until(lambda: len(workers()) == 2)
    wait_until(lambda: len(admin.connections()) == 2)
    wait_until(lambda: "pyamqprpc_connected 1" in Scrape(port).text)
    wait_until(lambda: 'pyamqprpc_relay_backlog{type="hosts"} 0' in Scrape(port).text)
    assert http(port, "/ports/a")[0] == 503
    amqp_connect().serve("ports", Ports())
    assert http(port, "/ports/nowhere") == (404, {"error": "there is no port nowhere"})

    # With one worker stopped, the other takes every request.
    for idle in workers():
        os.kill(idle, signal.SIGSTOP)
        with ThreadPoolExecutor(8) as pool:
            answers = pool.map(lambda id: http(port, f"/ports/{id}")[1]["id"], "abc" * 20)
            assert "".join(answers) == "abc" * 20
        os.kill(idle, signal.SIGCONT)
    # Each worker writes its metrics to their files a moment later.
    wait_until(lambda: "client_call_duration_seconds_count" in Scrape(port).text)
    wait_until(lambda: (calls("ok"), calls("remote_error"), calls("unroutable")) == (120, 1, 1))
    assert len(reply_queues()) == 2
    assert metric(Scrape(port), "build_info") == 1

    with amqp_link.outage():
        wait_until(lambda: metric(Scrape(port), "connected") == 0)
        wait_until(lambda: gunicorn.stderr.count("lost the connection") == 2)
        # It dies disconnected, and must not keep the gauge down, nor take its counts along.
        victim = workers()[0]
        os.kill(victim, signal.SIGKILL)
        wait_until(lambda: len(workers()) == 3)
    wait_until(lambda: metric(Scrape(port), "reconnects_total") == 1)
    wait_until(lambda: metric(Scrape(port), "connected") == 1)
    assert not list(shared.glob(f"gauge_*_{victim}.db"))
    assert calls("ok") == 120

    gunicorn.terminate()
    assert gunicorn.wait(60) == 0
    assert "Traceback" not in gunicorn.stderr
    # Only the killed worker's queue is left, and it expires.
    assert len(reply_queues()) == 1


def test_flask_under_uwsgi_calls_relays_and_closes_in_good_order(
    spawn, amqp_connect, admin, tmp_path, port
):
    env = {"DATABASE_URL": f"sqlite:///{tmp_path}/hosts.db"}
    assert spawn(FLASK / "web.py", env=env).wait() == 0
    options = ["uwsgi.ini", "--http-socket", f"127.0.0.1:{port}"]
    uwsgi = spawn(RUN_UWSGI, *options, env=env, cwd=FLASK)
    bus = amqp_connect()
    bus.serve("ports", Ports())
    watch = bus.watch("hosts")
    watch.subscribe(rack="r1")
    assert watch.wait_synced()

    def wills():
        return [queue for queue in admin.queues() if queue["name"].startswith("will_")]

    wait_until(lambda: len(wills()) == 2)
    assert http(port, "/ports/a") == (200, {"id": "a"})
    assert http(port, "/hosts/h1", {"rack": "r1"})[0] == 200
    wait_until(lambda: "h1" in watch.snapshot())

    uwsgi.terminate()
    assert uwsgi.wait(60) == 0
    assert "Traceback" not in uwsgi.stderr
    # A worker that was killed would leave its will for 10 s.
    assert not wills()


BUSY_MASTER = """
import os, threading, pyamqprpc
from uwsgidecorators import postfork

bus = pyamqprpc.connect()
groups = bus.publisher("groups")

def publish():
    while True:
        groups.changed("a")

threading.Thread(target=publish, daemon=True).start()

def app(environ, start_response):
    raise NotImplementedError

@postfork
def publish_in_worker():
    groups.changed("b")
    os.write(2, b"flushed: %r\\n" % groups.flush())
"""


def test_every_uwsgi_worker_starts_though_the_masters_bus_is_busy(spawn_alone, tmp_path, port):
    (tmp_path / "uwsgi_hooks.py").write_text(BUSY_MASTER)
    options = ["--processes", "6", "--http-socket", f"127.0.0.1:{port}"]
    master = spawn_alone(RUN_UWSGI, "--ini", FLASK / "uwsgi.ini", *options, cwd=tmp_path)
    wait_until(lambda: master.stderr.count("flushed: True") == 6)


HAND_PUBLISHING_APP = """
import json, os, pyamqprpc

bus = pyamqprpc.connect(lazy=True)
groups = bus.publisher("groups")

def app(environ, start_response):
    start_response("200 OK", [])
    return [json.dumps(os.getpid()).encode()]
"""


def worker_that_answers(port):
    try:
        _, pid = http(port, "/")
    except (URLError, ConnectionError):
        return None
    return pid


@pytest.mark.parametrize("server", ["gunicorn", "uwsgi"])
def test_a_worker_that_is_killed_before_its_first_event_causes_a_resync(
    server, gunicorn, spawn, amqp_bus, tmp_path, port
):
    (tmp_path / "web.py").write_text(HAND_PUBLISHING_APP)
    if server == "gunicorn":
        hook = example("howto/flask", "def post_worker_init")
        (tmp_path / "gunicorn.conf.py").write_text(f"preload_app = True\n{hook}")
        master = gunicorn("web:app", tmp_path, {})
    else:
        (tmp_path / "uwsgi_hooks.py").write_text(example("howto/flask", "@postfork"))
        options = [FLASK / "uwsgi.ini", "--http-socket", f"127.0.0.1:{port}"]
        master = spawn(RUN_UWSGI, *options, cwd=tmp_path)
    worker = wait_until(lambda: worker_that_answers(port))
    rows = [Resource("a", 1, "old")]
    fetches = []

    def fetch_rows(ids):
        fetches.append(list(rows))
        return fetches[-1]

    watch = amqp_bus.watch("groups", fetch=fetch_rows)
    watch.subscribe("a")
    # A new subscription is fetched twice. After that, only a resync can bring the change.
    wait_until(lambda: len(fetches) == 2)
    rows[0] = Resource("a", 2, "committed")
    os.kill(worker, signal.SIGKILL)
    wait_until(lambda: watch.get("a") == rows[0])
    master.terminate()
    master.wait(60)


def variables_of(postgres):
    env = {"PGHOST": "127.0.0.1", "PGPORT": str(postgres.port), "PGPASSWORD": postgres.password}
    return env | {"PGUSER": "postgres", "PGDATABASE": "postgres"}


@pytest.mark.slow
def test_a_django_migration_installs_the_triggers_and_its_reverse_removes_them(
    spawn_alone, tmp_path
):
    project = shutil.copytree(DJANGO, tmp_path / "project")
    (project / "fleet/migrations/0002.py").write_text(example("howto/migrations", "RunPython"))
    with Postgres() as postgres:
        for target, triggers in ("0002", 2), ("0001", 0):
            command = project / "manage.py", "migrate", "fleet", target
            assert spawn_alone(*command, env=variables_of(postgres)).wait(60) == 0
            ours = postgres.execute("SELECT count(*) FROM pg_trigger WHERE NOT tgisinternal")
            assert ours == [(triggers,)]


@pytest.mark.slow
def test_django_serves_publishes_and_calls_and_outlives_its_connections(spawn, gunicorn, port):
    with Postgres() as postgres:
        env = variables_of(postgres)
        env["DJANGO_SETTINGS_MODULE"] = "settings"
        manage = DJANGO / "manage.py"
        # Nothing listens on this port yet.
        no_broker = env | {"PYAMQPRPC_URL": f"amqp://127.0.0.1:{port}"}
        assert spawn(manage, "migrate", env=no_broker).wait(60) == 0
        tests = spawn(manage, "test", env=no_broker, cwd=DJANGO)
        assert tests.wait(90) == 0 and "Ran 1 test" in tests.stderr
        postgres.execute("INSERT INTO fleet_site VALUES (1, 'Oslo'), (2, 'Lima')")
        server = spawn(manage, "serve", env=env)
        web = gunicorn("django.core.wsgi:get_wsgi_application()", DJANGO, env)
        agent = spawn(example("howto/django", "subscribe"), cwd=DJANGO)
        server.expect("serving", 60)
        wait_until(lambda: booted_workers(web))

        status, answer = http(port, "/sites/1/devices", form={"name": "switch"})
        assert status == 201
        assert f"DeviceInfo(id=UUID('{answer['id']}'), name='switch'" in agent.readline()

        # Unless it is renewed, the connection of the one worker that has run is now broken.
        postgres.stop()
        postgres.start()
        refusal = (404, {"error": "there is no site 9"})
        assert http(port, "/sites/9/devices", form={"name": "router"}) == refusal
        postgres.execute("UPDATE fleet_device SET site_id = 2")
        assert agent.readline().endswith("new=None)")

        server.terminate()
        assert server.wait() == 0


@pytest.mark.slow
def test_the_command_serves_a_django_service_that_outlives_its_connections(spawn, amqp_bus):
    with Postgres() as postgres:
        env = variables_of(postgres) | {"DJANGO_SETTINGS_MODULE": "settings"}
        assert spawn(DJANGO / "manage.py", "migrate", env=env).wait(60) == 0
        postgres.execute("INSERT INTO fleet_site VALUES (1, 'Oslo')")
        words = ["serve", "fleet", "fleet.service:FleetService", "--workers", "1"]
        spawn(["-m", "pyamqprpc"], *words, env=env, cwd=DJANGO).expect("serving", 60)
        client = amqp_bus.client("fleet")
        assert client.call("add_device", name="switch", site_id=1)["name"] == "switch"
        postgres.stop()
        postgres.start()
        assert client.call("add_device", name="router", site_id=1)["name"] == "router"


class Pod:
    """The container of deployment.yaml as a process, and its probes as a kubelet runs them."""

    def __init__(self, spawn, url, port):
        manifest = yaml.safe_load((KUBERNETES / "deployment.yaml").read_text())
        (self.container,) = manifest["spec"]["template"]["spec"]["containers"]
        self.port = port
        self.env = {"HOSTNAME": "pod-1", "PROBE_ADDRESS": f"127.0.0.1:{port}", "PYAMQPRPC_URL": url}
        self.process = spawn(KUBERNETES / self.container["command"][1], env=self.env)
        wait_until(lambda: self.readiness() == 200)

    def readiness(self):
        try:
            response = fetch(f"http://127.0.0.1:{self.port}/", timeout=30)
        except HTTPError as error:
            response = error
        except (URLError, ConnectionError):
            return None
        with response:
            return response.status

    def liveness(self):
        """The probe's status, and all that it printed."""
        env = self.env | {"PATH": f"{Path(sys.executable).parent}:{os.defpath}"}
        command = self.container["livenessProbe"]["exec"]["command"]
        done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=60)
        return done.returncode, done.stdout + done.stderr


def test_a_pod_is_unready_in_an_outage_and_finishes_its_call_on_sigterm(
    spawn, amqp_connect, amqp_link, port
):
    pod = Pod(spawn, amqp_link.url, port)
    status, output = pod.liveness()
    assert (status, json.loads(output)["server"]) == (0, "pod-1")
    with amqp_link.outage():
        wait_until(lambda: pod.readiness() == 503)
    wait_until(lambda: pod.readiness() == 200)

    future = amqp_connect().client("ports").submit("plug", port_id="a")
    pod.process.expect("plugging")
    pod.process.terminate()
    assert (future.result(), pod.process.wait()) == ("plugged", 0)


@pytest.mark.slow
def test_the_liveness_probe_fails_for_a_hung_pod_and_not_for_an_outage(spawn, amqp_link, port):
    pod = Pod(spawn, amqp_link.url, port)
    pod.process.pause()
    status, output = pod.liveness()
    assert status == 1 and "CallTimeout" in output
    with amqp_link.outage():
        status, output = pod.liveness()
    assert status == 0 and "Unavailable" in output


def test_the_exporter_for_oslo_services_shows_the_metrics_of_another_process(
    spawn_alone, tmp_path, port
):
    env = {"PROMETHEUS_MULTIPROC_DIR": str(tmp_path)}
    exporter = example("howto/oslo-driver", "9464").replace("9464", f"{port}, '127.0.0.1'")
    spawn_alone(exporter.replace("signal.pause()", "print(); signal.pause()"), env=env).readline()
    spawn_alone("import pyamqprpc; pyamqprpc.connect().wait()", env=env)
    wait_until(lambda: "pyamqprpc_connected 1" in Scrape(port).text)
