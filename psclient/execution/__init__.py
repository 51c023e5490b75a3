"""Running and stopping calls on one worker.

A `WorkerSession` lasts from a worker's admission until its loss. Its `RemoteRunner` makes the
calls, its `CallControls` stop them, and its `WorkerCache` holds their large arguments. A
`Fence` ends a call's ops on a ps.
"""
