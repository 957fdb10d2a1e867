"""The references and their votes, and how a piece's results are compared with theirs."""
