"""Every assumption that psclient makes about TensorFlow's insides, with one module for each topic.

No other package uses a private name or an error text of TensorFlow's. `patches` lists what psclient
changes in the process. Each module has contract tests in `tests/tfcompat`, which show what to mend
when a new release of TensorFlow behaves differently.
"""

from psclient.tfcompat import releases

# Every client and server passes here before it imports a private name, which may have moved.
releases.check_installed()
