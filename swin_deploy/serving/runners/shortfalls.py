from swin_deploy.serving.runners.checks.shortfalls import IMAGE_ALLOWANCE_DB as IMAGE_ALLOWANCE_DB
from swin_deploy.serving.runners.checks.shortfalls import judged_variations as judged_variations
from swin_deploy.serving.runners.checks.shortfalls import variation_limit as variation_limit
