"""Layouts of the dashboard's plots and graphs, which its templates render."""
