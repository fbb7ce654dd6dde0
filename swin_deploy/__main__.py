"""`python -m swin_deploy`."""

from swin_deploy.cli import main

main(prog_name="swin-deploy")
