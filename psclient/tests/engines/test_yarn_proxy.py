"""skein's connections go straight to their target, though a proxy is set."""

import importlib.util
import socket
from multiprocessing.connection import wait

import pytest

from psclient.tests.support import LIMIT, python

SCRIPT = """
import sys
from psclient.launch import engine as managed
from psclient.launch.engines import yarn_proxy
skein = managed.import_optional("skein", "yarn")
yarn_proxy.connect_directly(skein)
security = skein.Security.new_credentials()
skein.ApplicationClient(sys.argv[1], "id", security=security).get_containers()
"""


@pytest.mark.skipif(not importlib.util.find_spec("skein"), reason="it needs psclient[yarn]")
def test_skein_stays_off_the_proxy():
    with (
        socket.create_server(("127.0.0.1", 0)) as proxy,
        socket.create_server(("127.0.0.1", 0)) as master,
    ):
        env = {"grpc_proxy": f"http://127.0.0.1:{proxy.getsockname()[1]}", "no_grpc_proxy": ""}
        with python(SCRIPT, f"127.0.0.1:{master.getsockname()[1]}", env=env) as process:
            reached = wait([proxy, master], LIMIT)
            process.kill()
    assert reached == [master]
