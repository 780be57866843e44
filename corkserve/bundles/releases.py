"""What `corkserve kubernetes` deploys: a bundle's image, or an image that holds the source."""

from __future__ import annotations

from corkserve.bundles import dockerfile, inspection, pinning, serving
from corkserve.framework.startup.serve_options import Target
from corkserve.kubernetes import release
from corkserve.kubernetes.release import Release


def release_of(target: Target, image: str, name: str | None) -> tuple[Release, list[str]]:
    """The release, and a sentence on each model whose version two of its pods may differ on."""
    if bundle := serving.find_bundle(target):
        application = release.load_for_pods(*serving.enter(bundle))
        unset = [each.name for each in bundle.info.envs if each.stage != "build" and not each.value]
        planned = release.plan_release(application, image, dockerfile.FOLDER, name, unset)
        return planned, bundle.info.models.unpinned
    image_target = release.target_in_image(*target)
    with inspection.tags_asked_for() as asked:
        application = release.load_for_pods(*target)
    release.check_folder_name(*target, application)
    planned = release.plan_release(application, image, image_target, name)
    return planned, pinning.unpinned_in_source(inspection.models_of(application, target, asked)[0])
