"""`python -m pipeline` is `pca`."""

from pipeline.cli import main

if __name__ == "__main__":
    main(prog_name="pca")
