"""What the API takes and gives, apart from reports. Keys are only ever added."""
