"""An unmanaged node group: one stack with its network, identity, launch template and Auto Scaling group."""

from rankup.base.errors import InputError
from rankup.tools.nodegroup import ec2, shell
from rankup.tools.nodegroup.ec2 import Json, attribute, ref, resource
from rankup.tools.nodegroup.model import Bundle, NodeGroup

_POLICIES = ("AmazonEKSWorkerNodePolicy", "AmazonEC2ContainerRegistryPullOnly", "AmazonEKS_CNI_Policy")

_USER_DATA = """\
MIME-Version: 1.0
Content-Type: multipart/mixed; boundary="NODE"

--NODE
Content-Type: application/node.eks.aws

apiVersion: node.eks.aws/v1alpha1
kind: NodeConfig
spec:
  cluster:
    name: "${ClusterName}"
    apiServerEndpoint: "${ClusterEndpoint}"
    certificateAuthority: "${ClusterCertificate}"
    cidr: "${ServiceCidr}"
  instance:
    localStorage:
      strategy: RAID0
  kubelet:
    flags:
%s
--NODE--
"""


def build(group: NodeGroup) -> Bundle:
    if group.node_role:
        raise InputError("the stack makes the nodes' role itself", hint="leave out --node-role")
    file = f"{group.title}.cloudformation.yaml"
    inputs = ec2.parameters()
    for name, value in (("ClusterName", group.cluster), ("SubnetId", group.subnet)):
        if value:
            inputs[name]["Default"] = value
    inputs["Nodes"] = {
        "Type": "Number",
        "Description": "Nodes to run now",
        "Default": 0 if group.capacity_block else group.nodes,
        "MinValue": 0,
        "MaxValue": group.nodes,
    }
    text = ec2.template(
        f"{group.nodes} x {group.machine.name} for EKS, {'with' if group.has_efa else 'without'} EFA",
        inputs,
        ec2.network(group) | _identity() | _nodes(group),
        {"NodeGroup": ref("NodeGroup"), "NodeRole": attribute("NodeRole", "Arn")},
    )
    notes = ["the cluster must accept access entries (authentication mode API or API_AND_CONFIG_MAP)"]
    if group.capacity_block:
        notes.append(f"the group starts empty; once the block has begun, apply again with NODES={group.nodes}")
    return Bundle(
        files={file: text},
        apply_inputs=shell.inputs(group, "CLUSTER", "SUBNET"),
        apply=_commands(group, file, inputs),
        remove_inputs=shell.inputs(group, "CLUSTER"),
        remove=shell.delete_stack(group),
        notes=notes,
    )


def _identity() -> Json:
    trust = {"Effect": "Allow", "Principal": {"Service": "ec2.amazonaws.com"}, "Action": "sts:AssumeRole"}
    return {
        "NodeRole": resource(
            "IAM::Role",
            AssumeRolePolicyDocument={"Version": "2012-10-17", "Statement": [trust]},
            ManagedPolicyArns=[{"Fn::Sub": f"arn:${{AWS::Partition}}:iam::aws:policy/{name}"} for name in _POLICIES],
        ),
        "NodeProfile": resource("IAM::InstanceProfile", Roles=[ref("NodeRole")]),
        "NodeAccess": resource(
            "EKS::AccessEntry",
            ClusterName=ref("ClusterName"),
            PrincipalArn=attribute("NodeRole", "Arn"),
            Type="EC2_LINUX",
        ),
    }


def _nodes(group: NodeGroup) -> Json:
    data = {
        "ImageId": ref("ImageId"),
        "IamInstanceProfile": {"Arn": attribute("NodeProfile", "Arn")},
        "UserData": {"Fn::Base64": {"Fn::Sub": _user_data(group)}},
    }
    tags = [("Name", group.title), ({"Fn::Sub": "kubernetes.io/cluster/${ClusterName}"}, "owned")]
    scaling = resource(
        "AutoScaling::AutoScalingGroup",
        MinSize="0",
        MaxSize=str(group.nodes),
        DesiredCapacity=ref("Nodes"),
        VPCZoneIdentifier=[ref("SubnetId")],
        LaunchTemplate={
            "LaunchTemplateId": ref("LaunchTemplate"),
            "Version": attribute("LaunchTemplate", "LatestVersionNumber"),
        },
        Tags=[{"Key": key, "Value": value, "PropagateAtLaunch": True} for key, value in tags],
    )
    return {
        "LaunchTemplate": ec2.launch_template(group, **data),
        "NodeGroup": scaling | {"DependsOn": ["FromItself", "ToItself", "NodeAccess"]},
    }


def _user_data(group: NodeGroup) -> str:
    flags = ["--node-labels=" + ",".join(f"{key}={value}" for key, value in group.labels.items())]
    flags += ["--register-with-taints={key}={value}:{effect}".format(**taint) for taint in group.taints]
    return _USER_DATA % "\n".join(f'    - "{flag}"' for flag in flags)


def _image_variant(group: NodeGroup) -> str:
    arch = "arm64" if group.machine.arch == "arm64" else "x86_64"
    return f"amazon-linux-2023/{arch}/{'neuron' if group.machine.neuron else 'nvidia'}"


def _commands(group: NodeGroup, file: str, inputs: Json) -> list[str]:
    lines, values = ec2.lookups(inputs)
    values |= {
        "ClusterName": "$CLUSTER",
        "SubnetId": "$SUBNET",
        "ImageId": "$IMAGE_ID",
        "Nodes": f"${{NODES:-{inputs['Nodes']['Default']}}}",
    }
    if group.zone:
        lines += [
            'FOUND=$(aws ec2 describe-subnets --subnet-ids "$SUBNET" --output text \\\n'
            "  --query 'Subnets[0].AvailabilityZone')",
            f'[ "$FOUND" = {group.zone} ] ||\n  {{ echo "$SUBNET is in $FOUND, not {group.zone}" >&2; exit 1; }}',
        ]
    return [
        *lines,
        shell.cluster_fact("VERSION", "version"),
        "IMAGE_ID=${IMAGE_ID:-$(aws ssm get-parameter --query Parameter.Value --output text \\\n"
        f'  --name "/aws/service/eks/optimized-ami/$VERSION/{_image_variant(group)}/recommended/image_id")}}',
        shell.stack_name(group),
        shell.deploy(file, values, "--capabilities CAPABILITY_IAM"),
    ]
