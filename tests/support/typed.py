"""The forms in which a value reaches us. Each has {} where the value goes."""

AS_TYPED = (
    "{}",
    '"{}"',  # cmd.exe: set NAME="value"
    "'{}'",
    "{} ",  # cmd.exe: set NAME=value && python
    ' " {} " ',
    '""{}""',
    '{}"',  # An argument that ended in a backslash and a quote.
    "\t{}\r",  # A script with Windows' line ends.
    "\u202a{}",  # Explorer's Properties dialog.
    '"\u202a{}\u202c"',
    '\u200e"{}"',
    "\ufeff{}\u200b",
    "\u201c{}\u201d",  # A web page.
    "\u2018{}\u2019\u00a0",
)
