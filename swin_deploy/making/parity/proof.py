from swin_deploy.serving.runners.checks.proof import failed_on_nothing as failed_on_nothing
from swin_deploy.serving.runners.checks.proof import unproven as unproven
