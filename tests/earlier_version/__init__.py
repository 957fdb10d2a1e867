"""What an earlier opblame wrote still works.

`written/` is the output of commit fabd7a1 on the target `planted`. Never write it again with a later version.

    data.sql        a dump of a data folder's SQLite database
    files.json      its file store, in base64
    answers.json    what that version's API answered, and the made-up secrets of that folder
    baseline.json   the --json of a run on `models/`
    waived.toml     that run's configuration, with a waiver for the fingerprint of each finding
"""
