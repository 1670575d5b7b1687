"""The paper's studies, demonstrations and benchmarks. Each module has a `conduct(notebook)`."""
