//! Remembers the tools of recent conversations.
//!
//! Codex asks for a summary by sending the whole conversation with no tools. The list opens the prompt, so without it
//! everything would be read again. With it, and calls forbidden, only the question is.

use std::collections::VecDeque;
use std::hash::{BuildHasher, RandomState};
use std::sync::{Mutex, PoisonError};

use cuesta_engine::Owner;

use crate::{Conversation, Role, Tool, ToolChoice};

const MOST_SESSIONS: usize = 32;

#[derive(Default)]
pub(crate) struct Sessions {
    hasher: RandomState,
    /// The latest last.
    tools: Mutex<VecDeque<(u64, Vec<Tool>)>>,
}

impl Sessions {
    /// A title request may have the same session, but it does not begin with the same messages.
    fn key(&self, conversation: &Conversation, owner: Owner) -> Option<u64> {
        let opening = conversation.messages.iter().take_while(|message| message.role != Role::Assistant);
        let texts: Vec<_> = opening.map(|message| &message.content).collect();
        conversation.session.as_ref().map(|session| self.hasher.hash_one((owner, session, texts)))
    }

    /// Notes a conversation's tools, or gives them back to a later turn that has none.
    pub fn carry_tools(&self, conversation: &mut Conversation, owner: Owner) {
        let Some(key) = self.key(conversation, owner) else { return };
        let mut known = self.tools.lock().unwrap_or_else(PoisonError::into_inner);
        if !conversation.tools.is_empty() {
            known.retain(|(other, _)| *other != key);
            if known.len() == MOST_SESSIONS {
                known.pop_front();
            }
            known.push_back((key, conversation.tools.clone()));
        } else if conversation.messages.iter().any(|message| message.role == Role::Assistant)
            && let Some((_, tools)) = known.iter().find(|(other, _)| *other == key)
        {
            (conversation.tools, conversation.tool_choice) = (tools.clone(), ToolChoice::None);
        }
    }
}
