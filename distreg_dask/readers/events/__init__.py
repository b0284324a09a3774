"""Making bags of raw events: which rows count, when they happened, and whose they are.

===========  ==================================================================
module       job
===========  ==================================================================
`times`      reading times on the study's clock, and telling dates from words
`windows`    cutting that clock into windows
`ids`        ids that are made of several columns and a window
`filters`    the expression of ``--where``
`cells`      a batch's columns, read as all of those need them
===========  ==================================================================

`schema.event_tables` applies them to a table.
"""
