"""CloudFormation resources for the network and the instances, whichever tool then makes the nodes."""

from typing import Any

from rankup.base.formats import yamlio
from rankup.tools.nodegroup import cards, shell
from rankup.tools.nodegroup.model import NodeGroup

Json = dict[str, Any]

_PARAMETERS = {
    "ClusterName": ("String", "Name of the EKS cluster"),
    "ClusterEndpoint": ("String", "Address of its API server"),
    "ClusterCertificate": ("String", "Its certificate authority, in base64"),
    "ServiceCidr": ("String", "Its Service address range, not the VPC's"),
    "ClusterSecurityGroup": ("AWS::EC2::SecurityGroup::Id", "The security group that EKS made for it"),
    "VpcId": ("AWS::EC2::VPC::Id", "Its VPC"),
    "SubnetId": ("AWS::EC2::Subnet::Id", "One private subnet with outbound access; EFA cannot cross zones"),
    "ImageId": ("AWS::EC2::Image::Id", "The EKS Amazon Linux 2023 image for this accelerator"),
}
# Parameters that `aws eks describe-cluster` answers: shell variable and query.
_CLUSTER_FACTS = {
    "ClusterEndpoint": ("ENDPOINT", "endpoint"),
    "ClusterCertificate": ("CERTIFICATE", "certificateAuthority.data"),
    "ServiceCidr": ("CIDR", "kubernetesNetworkConfig.serviceIpv4Cidr"),
    "ClusterSecurityGroup": ("CLUSTER_GROUP", "resourcesVpcConfig.clusterSecurityGroupId"),
    "VpcId": ("VPC", "resourcesVpcConfig.vpcId"),
}


def ref(name: str) -> Json:
    return {"Ref": name}


def attribute(name: str, key: str) -> Json:
    return {"Fn::GetAtt": [name, key]}


def resource(kind: str, **properties: Any) -> Json:
    return {"Type": f"AWS::{kind}", "Properties": properties}


def parameters(*names: str) -> Json:
    return {name: dict(zip(("Type", "Description"), _PARAMETERS[name], strict=True)) for name in names or _PARAMETERS}


def lookups(names: Json) -> tuple[list[str], dict[str, str]]:
    """Shell lines that read these parameters from the cluster, and each one's value afterwards."""
    facts = {name: _CLUSTER_FACTS[name] for name in names if name in _CLUSTER_FACTS}
    lines = [shell.cluster_fact(*fact) for fact in facts.values()]
    return lines, {name: f"${variable}" for name, (variable, _) in facts.items()}


def template(description: str, inputs: Json, resources: Json, outputs: Json) -> str:
    document = {
        "AWSTemplateFormatVersion": "2010-09-09",
        "Description": description,
        "Parameters": inputs,
        "Resources": resources,
        "Outputs": {name: {"Value": value} for name, value in outputs.items()},
    }
    return yamlio.dump(document)


def network(group: NodeGroup) -> Json:
    """A security group open to itself alone, and a cluster placement group unless capacity is reserved.

    EFA needs the outbound rule to name the group: a rule for every address does not cover it. The rules
    are separate resources because a group cannot refer to itself.
    """

    def to_itself(kind: str, peer: str) -> Json:
        own = {key: attribute("NodeSecurityGroup", "GroupId") for key in ("GroupId", peer)}
        return resource(f"EC2::SecurityGroup{kind}", **own, IpProtocol="-1")

    resources = {
        "NodeSecurityGroup": resource(
            "EC2::SecurityGroup",
            GroupDescription=f"Traffic between the nodes of {group.title}",
            VpcId=ref("VpcId"),
        ),
        "FromItself": to_itself("Ingress", "SourceSecurityGroupId"),
        "ToItself": to_itself("Egress", "DestinationSecurityGroupId"),
    }
    if group.makes_placement_group:
        resources["PlacementGroup"] = resource("EC2::PlacementGroup", Strategy="cluster")
    return resources


def launch_template(group: NodeGroup, **more: Any) -> Json:
    """`more` is the image, identity and user data, which a managed group supplies itself."""
    made = resource("EC2::LaunchTemplate", LaunchTemplateData=more | _instance(group))
    if group.machine.name.startswith(("trn2", "p6e-")):
        # cfn-lint looks types up in a price list, by default us-east-1's, and these are not on it.
        made["Metadata"] = {"cfn-lint": {"config": {"ignore_checks": ["E3628"]}}}
    return made


def _instance(group: NodeGroup) -> Json:
    disk = {"VolumeSize": group.disk, "VolumeType": "gp3", "Encrypted": True, "DeleteOnTermination": True}
    data: Json = {
        "InstanceType": group.machine.name,
        "MetadataOptions": {"HttpTokens": "required", "HttpPutResponseHopLimit": 1},
        "BlockDeviceMappings": [{"DeviceName": "/dev/xvda", "Ebs": disk}],
    }
    if group.makes_placement_group or group.placement_group:
        data["Placement"] = {"GroupName": group.placement_group or ref("PlacementGroup")}
    if group.reservation:
        target = {"CapacityReservationId": group.reservation}
        data["CapacityReservationSpecification"] = {"CapacityReservationTarget": target}
    if group.capacity_block:
        data["InstanceMarketOptions"] = {"MarketType": "capacity-block"}
    data["NetworkInterfaces"] = [
        {
            "NetworkCardIndex": interface.card,
            "DeviceIndex": interface.device,
            "InterfaceType": interface.type,
            "DeleteOnTermination": True,
            # Once a template names any group EKS stops adding the cluster's, without which no node joins.
            "Groups": [attribute("NodeSecurityGroup", "GroupId"), ref("ClusterSecurityGroup")],
        }
        for interface in cards.interfaces(group)
    ]
    return data
