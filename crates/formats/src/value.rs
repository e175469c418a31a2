//! The values of metadata keys.

use std::fmt;

use crate::quoted;

macro_rules! value_types {
    ($($variant:ident($type:ty) = $id:literal, $name:literal;)*) => {
        /// One metadata value. Make one with `.into()` from a scalar, a string or a `Vec` of either.
        #[derive(Clone, Debug, PartialEq)]
        pub enum Value {
            $($variant($type),)*
        }

        /// A list of values of one type.
        #[derive(Clone, Debug, PartialEq)]
        pub enum Array {
            $($variant(Vec<$type>),)*
        }

        impl Value {
            pub(crate) fn type_id(&self) -> u32 {
                match self { $(Value::$variant(_) => $id,)* }
            }
        }

        impl Array {
            pub(crate) fn element_type_id(&self) -> u32 {
                match self { $(Array::$variant(_) => $id,)* }
            }

            /// The name of the elements' type.
            pub fn element_type(&self) -> &'static str {
                match self { $(Array::$variant(_) => $name,)* }
            }

            /// The number of elements.
            pub fn len(&self) -> usize {
                match self { $(Array::$variant(items) => items.len(),)* }
            }

            /// A copy of one element.
            pub fn get(&self, index: usize) -> Option<Value> {
                match self { $(Array::$variant(items) => items.get(index).cloned().map(Value::$variant),)* }
            }
        }

        $(
            impl From<$type> for Value {
                fn from(value: $type) -> Self {
                    Value::$variant(value)
                }
            }

            impl From<Vec<$type>> for Value {
                fn from(items: Vec<$type>) -> Self {
                    Value::Array(Array::$variant(items))
                }
            }
        )*
    };
}

value_types! {
    U8(u8) = 0, "u8";
    I8(i8) = 1, "i8";
    U16(u16) = 2, "u16";
    I16(i16) = 3, "i16";
    U32(u32) = 4, "u32";
    I32(i32) = 5, "i32";
    F32(f32) = 6, "f32";
    Bool(bool) = 7, "bool";
    String(String) = 8, "string";
    Array(Array) = 9, "array";
    U64(u64) = 10, "u64";
    I64(i64) = 11, "i64";
    F64(f64) = 12, "f64";
}

impl From<&str> for Value {
    fn from(text: &str) -> Self {
        Value::String(text.to_owned())
    }
}

impl Array {
    /// Whether there are no elements.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// A copy of each element.
    pub fn iter(&self) -> impl Iterator<Item = Value> + '_ {
        (0..self.len()).filter_map(|index| self.get(index))
    }
}

impl Value {
    /// The value, if it has one of the integer types.
    pub fn as_integer(&self) -> Option<i128> {
        Some(match *self {
            Value::U8(n) => n.into(),
            Value::I8(n) => n.into(),
            Value::U16(n) => n.into(),
            Value::I16(n) => n.into(),
            Value::U32(n) => n.into(),
            Value::I32(n) => n.into(),
            Value::U64(n) => n.into(),
            Value::I64(n) => n.into(),
            _ => return None,
        })
    }
}

/// One short line, safe for a terminal: long strings and arrays are cut.
impl fmt::Display for Value {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        const SHOWN: usize = 8;
        match self {
            Value::F32(x) => write!(f, "{x:?}"),
            Value::F64(x) => write!(f, "{x:?}"),
            Value::Bool(x) => write!(f, "{x}"),
            Value::String(text) => f.write_str(&quoted(text)),
            Value::Array(array) => {
                let shown = array.iter().take(SHOWN).map(|item| item.to_string()).collect::<Vec<_>>().join(", ");
                match array.len() {
                    0..=SHOWN => write!(f, "[{shown}]"),
                    count => write!(f, "[{shown}, ... {count} in all]"),
                }
            }
            integer => write!(f, "{}", integer.as_integer().unwrap_or_default()),
        }
    }
}
