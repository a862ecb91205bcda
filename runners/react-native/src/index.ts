export { type Bundle, readBundle } from "./bundle";
export { type Chat, type ChatReply, openChat } from "./chat";
export { type ChatSettings, chatOptions, type Tool } from "./chatOptions";
export { embedderOptions, embeddingText } from "./embedding";
export { oneTile } from "./pictures";
export type { Reply } from "./replies";
export { speechOptions } from "./speech";
