"""Sign in to the CodeArtifact repository that CA_REPOSITORY_ARN names."""

import re
from dataclasses import dataclass, field
from typing import Any

from sageserve.errors import ModelError

_ARN = re.compile(
    r"arn:[^:]+:codeartifact:(?P<region>[a-z0-9]+(?:-[a-z0-9]+)*):(?P<owner>[^:]+)"
    r":repository/(?P<domain>[^/]+)/(?P<repository>[^/]+)"
)


@dataclass(frozen=True)
class Index:
    url: str
    token: str = field(repr=False)


def sign_in(arn: str) -> Index:
    from sageserve.models.aws import AwsService

    parts = _ARN.fullmatch(arn.strip())
    if parts is None:
        raise ModelError(
            f"CA_REPOSITORY_ARN is {arn!r}, which is not a repository's ARN. Its form is "
            "arn:aws:codeartifact:REGION:ACCOUNT:repository/DOMAIN/REPOSITORY."
        )
    domain = {"domain": parts["domain"], "domainOwner": parts["owner"]}

    def ask(client: Any) -> Index:
        token = client.get_authorization_token(**domain)["authorizationToken"]
        reply = client.get_repository_endpoint(
            **domain, repository=parts["repository"], format="pypi"
        )
        return Index(f"{reply['repositoryEndpoint'].rstrip('/')}/simple/", token)

    return AwsService("codeartifact", parts["region"]).call(
        ask,
        doing=f"sign in to {arn} (CA_REPOSITORY_ARN)",
        advice="The execution role needs codeartifact:GetAuthorizationToken, "
        "codeartifact:GetRepositoryEndpoint, codeartifact:ReadFromRepository and "
        "sts:GetServiceBearerToken.",
    )
