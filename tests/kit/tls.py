"""Certificates made for one run, and a broker that uses them."""

import ssl
import subprocess
from contextlib import ExitStack

from pyamqprpc.testing import Broker
from pyamqprpc.testing._ports import LOOPBACK, reserve_port


class Certificates:
    """Paths of PEM files in `folder`. Each certificate's key is beside it, with the suffix .key.

    `ca` signed `server` (for "localhost" alone) and `client`; `wrong_ca` signed `wrong_client`.
    """

    def __init__(self, folder):
        self._folder = folder
        self.ca = self._authority("ca")
        self.server = self._issue("server", self.ca, "subjectAltName=DNS:localhost")
        self.client = self._issue("client", self.ca, "extendedKeyUsage=clientAuth")
        self.wrong_ca = self._authority("wrong-ca")
        self.wrong_client = self._issue("stranger", self.wrong_ca, "extendedKeyUsage=clientAuth")

    def context(self, *, ca=None, client=None):
        """Return a client's context that trusts `ca` (ours by default) and presents `client`."""
        context = ssl.create_default_context(cafile=ca or self.ca)
        if client:
            context.load_cert_chain(client, client.with_suffix(".key"))
        return context

    def _authority(self, name):
        return self._make(name, ["basicConstraints=critical,CA:true", "keyUsage=keyCertSign"])

    def _issue(self, name, ca, extension):
        signer = ["-CA", ca, "-CAkey", ca.with_suffix(".key")]
        return self._make(name, ["basicConstraints=CA:false", extension], signer)

    def _make(self, name, extensions, signer=()):
        path = self._folder / f"{name}.pem"
        command = ["openssl", "req", "-x509", "-days", "2", "-subj", f"/CN={name}", *signer]
        command += ["-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-noenc"]
        command += ["-out", path, "-keyout", path.with_suffix(".key")]
        for extension in extensions:
            command += ["-addext", extension]
        subprocess.run(command, check=True, capture_output=True)
        return path


class TlsBroker(Broker):
    """A broker that also listens with TLS, at `tls_url`.

    `wrong_host_url` reaches the same listener by a name that its certificate does not have.
    """

    def __init__(self, certificates, *, require_client_certificate=False, config=""):
        with ExitStack() as cleanup:
            self.tls_port = reserve_port(cleanup)
            super().__init__(
                f"listeners.ssl.default = {LOOPBACK}:{self.tls_port}\n"
                f"ssl_options.cacertfile = {certificates.ca}\n"
                f"ssl_options.certfile = {certificates.server}\n"
                f"ssl_options.keyfile = {certificates.server.with_suffix('.key')}\n"
                "ssl_options.verify = verify_peer\n"
                f"ssl_options.fail_if_no_peer_cert = {str(require_client_certificate).lower()}\n"
                f"{config}"
            )
            self._cleanup.enter_context(cleanup.pop_all())
        self.tls_url = f"amqps://guest:guest@localhost:{self.tls_port}/%2F"
        self.wrong_host_url = self.tls_url.replace("localhost", LOOPBACK)
