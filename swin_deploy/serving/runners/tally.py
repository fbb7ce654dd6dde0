from swin_deploy.serving.runners.checks.tally import Tally as Tally
