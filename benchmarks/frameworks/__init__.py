"""The programs, in one file for each framework, written as a practised user of it would write them.

Beside a function for each `Case.program`, a file has:

- `scope(device)`: a context manager, inside which everything else is called;
- `prepare(case, mode, device)`: a function of no arguments that does the case's work once and returns its result;
- `wait(result)`: returns when the device has finished that call and all earlier ones;
- `to_numpy(tensor)`.
"""
