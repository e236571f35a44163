"""One module per subcommand. They import torch only when run."""
