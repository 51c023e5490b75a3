from psclient.tests.tfcompat.conftest import channel

__all__ = ["channel"]
