// README
import { openChat } from "etkit-react-native";

export async function converse(folder: string, show: (text: string) => void): Promise<void> {
  const chat = await openChat(folder, { maxNewTokens: 128 });
  try {
    await chat.send("Name a fruit.", show);
    await chat.send("And another?", show);
  } finally {
    chat.dispose();
  }
}
// END
