apiVersion: v2
name: cairn
description: Replicated block storage for virtual machines
type: application
version: 0.2.0
appVersion: 0.2.0
kubeVersion: ">=1.27.0-0"
