//! rdma-core's own tests, from Debian's python3-pyverbs.

pub const SOURCE: &str = "/usr/share/doc/rdma-core/tests";

/// Runs those that are not for one vendor, in the current folder.
///
/// The connection manager's tests look for the device's interface under `/sys/class`, where no software
/// device has one. So `unshare` gives them a mount namespace in which it does.
pub fn script(device: &str, interface: &str, unshare: &str, launcher: &str) -> String {
    format!(
        "cp -r {SOURCE} .; gunzip tests/*.gz; rm tests/test_mlx5* tests/test_efa* tests/test_cuda*
        {unshare} --mount sh -ec '
            classes=$(ls /sys/class); real=$PWD/real; mkdir real
            mount --rbind /sys real; mount -t tmpfs none /sys/class; cd /sys/class
            mkdir -p infiniband/{device}/device/net/{interface}
            for class in $classes; do [ -e $class ] || ln -s $real/class/$class .; done
            ln -s $real/class/infiniband/{device}/* infiniband/{device}/
            cd $real/..; {launcher} /usr/bin/python3 tests/run_tests.py -v --dev {device}'"
    )
}
