//! The frames around the masters' commands, images and backups, as releases wrote them. The
//! cluster's tests pin the schema of what is inside.

#[path = "../../../../tests/fixtures/pins.rs"]
mod pins;

use cairn_protocol::{ClusterId, Level};

use self::pins::{ADVICE, pinned};
use crate::{
    Backup, State,
    stored::{Bootstrap, COMMAND, Command, command::Action},
};

const CLUSTER: ClusterId = ClusterId(0x1112_1314_1516_1718);
const UNIX_S: u64 = 0x3132_3334;

#[test]
fn a_command_its_image_and_their_backup() {
    let action = Some(Action::Bootstrap(Bootstrap { cluster: CLUSTER.0, level: 0 }));
    let command = Command { token: 0x2122_2324_2526_2728, action };
    let bytes = pinned("masters.v1.command", &COMMAND.encode(Level::FIRST, [command.clone()]));
    assert_eq!(COMMAND.decode(&bytes), Ok(command), "{ADVICE}");

    let mut state = State::default();
    state.apply(&bytes).expect(ADVICE);
    let image = pinned("masters.v1.image", &state.snapshot());
    let restored = State::from_snapshot(&image).expect(ADVICE);
    assert_eq!((restored.cluster(), &restored.snapshot()), (CLUSTER, &image), "{ADVICE}");

    let bytes = pinned("masters.v1.backup", &Backup::encode(image, UNIX_S));
    let backup = Backup::decode(&bytes).expect(ADVICE);
    assert_eq!((backup.cluster(), backup.unix_s), (CLUSTER, UNIX_S), "{ADVICE}");
}
