"""The release of psclient. A client refuses a server of another one."""

__version__ = "0.2.0"
