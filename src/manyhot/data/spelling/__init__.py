"""The one place where a typed value becomes its cell, for files, frames and requests.

`python` says what each value's text is. `arrow` writes the same text a column at a time.
"""
